"""What a score table, and so a detector, came from. docs/formats.md calls it `info`."""

from msgspec import Struct

from scoreguard.records import Scalars


class Normalisation(Struct, frozen=True):
    """A network's input is (pixels[order] - mean) / std. None leaves a step out."""

    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    order: tuple[int, ...] | None = None


class SavedFrame(Struct, frozen=True):
    channels: int
    height: int
    width: int
    crop: float | None
    interpolation: str
    floors_crop: bool


class Preprocessing(Struct, frozen=True):
    """A user's or a library's function is never stored, only enough to know it again."""

    function: str | None
    colours: Normalisation
    source: tuple[int, int, int]
    fingerprint: list[int]


class SavedModel(Normalisation, frozen=True, kw_only=True):
    name: str
    frame: SavedFrame
    fingerprint: list[list[float]]
    preprocessing: Preprocessing | None = None


class Provenance(Struct, frozen=True):
    output: str = "logits"
    outputs: int | None = None
    """How many scores the model gives for an image, where that is not the number of classes."""
    class_names: list[str] | None = None
    looks: list[str] = []
    views: list[str] = []
    own_views: dict[str, list[float]] = {}
    """The fingerprint of each view that is a user's function."""
    gates: dict[str, str] = {}
    """For each gate that reads the pixels, a digest of its network."""
    attacks: dict[str, Scalars] = {}
    fixed: list[str] = []
    """The attacks whose settings were given, and not tuned to the model."""
    protected: list[int] = []
    """The classes that an attacker wants to get out of."""
    rare: list[int] | None = None
    rare_attacks: dict[str, Scalars] = {}
    model: SavedModel | None = None
    seen: dict[str, str] = {}
    """The digests, in hexadecimal, of the images that fitted, calibrated, and trained a copy."""
    protocol: Scalars | None = None
    accuracy: float | None = None

    @property
    def exempt(self) -> int | None:
        """The one protected class. No attack out of it can end in it, so it needs no alarm."""
        return self.protected[0] if len(self.protected) == 1 else None

    def class_name(self, label: int) -> str:
        return self.class_names[label] if self.class_names else str(label)
