"""A user's attacked or odd but honest images, traced to the clean ones that they came from."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from scoreguard.errors import InputError
from scoreguard.generation.settings import Settings
from scoreguard.generation.survey import Survey, survey_images
from scoreguard.images.sources import open_images
from scoreguard.scores.table import CALIBRATION, FIT, OWN, OWN_HARMLESS, ScoreTable

# In a thumbnail a perturbation all but cancels, and other images differ more than this. A strong
# perturbation is allowed more, as long as no second image comes close.
_SAME_PICTURE = 0.012
_FEWEST_HARMLESS = 20


@dataclass(frozen=True)
class OwnImages:
    name: str
    """The `attack` of their rows."""
    survey: Survey
    sources: NDArray[np.int64]
    labels: NDArray[np.int64]
    parts: NDArray[np.str_]
    success: NDArray[np.bool_]

    def digests(self, *parts: str) -> NDArray[np.uint64]:
        return self.survey.digests[np.isin(self.parts, parts)]

    @property
    def notices(self) -> list[str]:
        unknown = int((self.labels < 0).sum()) if self.name == OWN else 0
        warning = (
            f"Success is unknown for {unknown} of your {len(self.labels)} attacked images, "
            "which have no label and no original among the clean images. They count as successful, "
            "so any that does not fool the model lowers the detection rate."
        )
        return [*self.survey.notices, *([warning] if unknown else [])]

    def annotate(self, table: ScoreTable, rows: NDArray[np.int64]) -> ScoreTable:
        unknown = np.full(len(table), np.nan, dtype=np.float32)
        success = self.success[np.searchsorted(self.survey.rows, rows)]
        return replace(table, success=success, l2=unknown, linf=unknown)


def read_own_attacks(
    images: Any, clean: Survey, parts: NDArray[np.str_], settings: Settings
) -> OwnImages:
    """An image whose original is among the clean ones shares its part and its label.

    Any other is judged by its own label, or else taken to be a successful attack.
    """
    runner, names = clean.runner, clean.class_names
    opened = open_images(images, channels=runner.frame.channels)
    # Folders may be named after attacks, not classes.
    known = {*(clean.images.class_names or ()), *(names or ()), *map(str, range(runner.classes))}
    has_classes = set(opened.class_names or ()) <= known
    opened = replace(opened, class_names=clean.images.class_names or opened.class_names)
    settings = structs.replace(settings, use_labels=has_classes)
    own = survey_images(opened, clean.classifier, runner, settings, names)
    nearest, traced = _originals(own, clean)
    labels = np.where(traced, clean.labels[nearest], np.where(own.has_label, own.labels, -1))
    elsewhere = np.random.default_rng(settings.seed).choice(parts[parts != CALIBRATION], len(own))
    return OwnImages(
        OWN,
        own,
        sources=np.where(traced, clean.rows[nearest], len(clean.images) + own.rows),
        labels=labels,
        parts=np.where(traced, parts[nearest], elsewhere),
        success=(own.predicted != labels) & (clean.correct[nearest] | ~traced),
    )


def read_harmless(
    images: Any, clean: Survey, parts: NDArray[np.str_], settings: Settings
) -> OwnImages:
    """They are split as the clean images are. Their labels, if any, are not read."""
    opened = open_images(images, channels=clean.runner.frame.channels)
    settings = structs.replace(settings, use_labels=False)
    own = survey_images(opened, clean.classifier, clean.runner, settings).without(clean.used)
    if FIT in parts and len(own) < _FEWEST_HARMLESS:
        raise InputError(
            f"fitting needs at least {_FEWEST_HARMLESS} distinct harmless images, not {len(own)}"
        )
    nearest, traced = _originals(own, clean)
    even = np.sort(parts)[np.arange(len(own)) * len(parts) // len(own)]
    return OwnImages(
        OWN_HARMLESS,
        own,
        sources=np.where(traced, clean.rows[nearest], len(clean.images) + own.rows),
        labels=np.full(len(own), -1),
        parts=np.where(
            traced, parts[nearest], np.random.default_rng(settings.seed).permutation(even)
        ),
        success=np.ones(len(own), dtype=bool),
    )


def _originals(own: Survey, clean: Survey) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """For each image the nearest clean one, and whether that is its original."""
    from sklearn.neighbors import NearestNeighbors

    index = NearestNeighbors(n_neighbors=min(2, len(clean)), algorithm="brute")
    distances, neighbours = index.fit(clean.thumbnails).kneighbors(own.thumbnails)
    same = _SAME_PICTURE * np.sqrt(own.thumbnails.shape[1])
    return neighbours[:, 0], distances[:, 0] <= np.clip(distances[:, -1] * 2 / 3, same, 5 * same)
