"""Options that several commands share, and turning them into objects."""

import inspect
import os
from collections.abc import Callable
from dataclasses import dataclass, is_dataclass
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from scoreguard.errors import InputError

if TYPE_CHECKING:
    from scoreguard.detection.detector import Detector
    from scoreguard.guard import Guard
    from scoreguard.models.classifier import Classifier
    from scoreguard.monitor.monitor import Monitor

Model = Annotated[
    str | None,
    Option(
        help="file.py:function, package.module:function, timm:NAME, hf:NAME, "
        "or a .pt2, TorchScript or .onnx file."
    ),
]
Device = Annotated[str | None, Option(help="cpu, cuda or mps. Chosen automatically.")]
Preprocess = Annotated[
    str | None,
    Option(help="file.py:function, your service's way from a PIL image to the model's input."),
]
ClassNames = Annotated[
    str | None, Option(help="The model's classes in order: a,b,c or a file with one on each line.")
]
Data = Annotated[
    str | None, Option(help="Clean images: a folder, parquet files, an .npz, or cifar10.")
]
Labels = Annotated[
    bool, Option(help="Read the data's labels, or let the model's predictions stand in.")
]
Limit = Annotated[int | None, Option(min=1, help="Use a random sample of this many images.")]
Seed = Annotated[int, Option(min=0)]
Attacks = Annotated[
    str | None,
    Option(help="default, standard, paper, or a list such as fgsm,pgd:8/255,file.py:attack."),
]
Adversarial = Annotated[
    str | None, Option(help="Your own attacked images or, with --scores, scores.")
]
Surrogates = Annotated[
    list[str] | None,
    Option("--surrogate", help="A similar model to transfer attacks from. Repeat it for several."),
]
Harmless = Annotated[str | None, Option(help="Your odd but honest images.")]
Harden = Annotated[
    str | None, Option(help="Images to train a hardened copy on, such as the model's training set.")
]
HardenSteps = Annotated[int | None, Option(min=1, help="The copy's training steps.")]
Scores = Annotated[
    Path | None, Option(help="A score table (CSV, parquet, .npy) in place of a model.")
]
Ray = Annotated[str | None, Option(help="Run the attacks on Ray: local, or a cluster's address.")]
Folder = Annotated[Path, Option(help="The folder to write to.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace earlier results.")]


def required(value: Any, option: str) -> Any:
    if value is None:
        raise InputError(f"missing option {option}")
    return value


def refuse_with_scores(**options: Any) -> None:
    if given := [name for name, value in options.items() if value]:
        raise InputError(f"--{given[0].replace('_', '-')} has no use together with --scores")


def number(text: str) -> float:
    from scoreguard.attacks.registry import parse_number

    return parse_number(text)


def numbers(text: str | None) -> list[float] | None:
    return None if text is None else list(map(number, text.replace(",", " ").split()))


@dataclass(frozen=True, kw_only=True)
class _ModelOptions:
    model: Model = None
    weights: Annotated[Path | None, Option(help="A state_dict to load into the model.")] = None
    preprocess: Preprocess = None
    hardened_model: Annotated[
        str | None, Option(help="A robust model of your own, named as --model is.")
    ] = None
    device: Device = None

    def classifier(self, **more: Any) -> Classifier:
        required(self.model, "--model")
        from scoreguard.models.classifier import Classifier

        return Classifier(
            self.model, weights=self.weights, preprocess=self.preprocess, device=self.device, **more
        )

    def beside(self, names: list[str] | None) -> list[Classifier]:
        """Other models, on the same device."""
        from scoreguard.models.classifier import Classifier

        return [Classifier(name, device=self.device) for name in names or ()]

    def robust(self) -> Classifier | None:
        return self.beside([self.hardened_model])[0] if self.hardened_model else None


@dataclass(frozen=True, kw_only=True)
class NewModel(_ModelOptions):
    """A model that no detector remembers yet."""

    mean: Annotated[str | None, Option(help="Its normalisation, such as 0.485,0.456,0.406.")] = None
    std: Annotated[str | None, Option(help="Its normalisation, such as 0.229,0.224,0.225.")] = None
    size: Annotated[str | None, Option(help="Its input size, such as 224 or 96x128 (HxW).")] = None
    class_names: ClassNames = None

    def described(self) -> Classifier:
        sides = [
            int(side) for side in numbers(self.size and self.size.lower().replace("x", ",")) or ()
        ]
        if len(sides) > 2:
            raise InputError(f"--size is one number or HEIGHTxWIDTH, not {self.size}")
        names = None if self.class_names is None else _names(self.class_names)
        size = (sides[0], sides[-1]) if sides else None
        return self.classifier(
            mean=numbers(self.mean), std=numbers(self.std), size=size, class_names=names
        )


@dataclass(frozen=True, kw_only=True)
class Saved(_ModelOptions):
    """A detector file, and what joins it to its model again."""

    path: Annotated[Path, Argument(metavar="DETECTOR", help="A detector.safetensors file.")]
    views: Annotated[str, Option(help="Your own views again, as file.py:function,...")] = ""
    fpr: Annotated[float | None, Option(help="A false-alarm rate in place of its own.")] = None

    def detector(self) -> Detector:
        from scoreguard.detection.detector import Detector

        return Detector.load(self.path).with_fpr(self.fpr)

    def guard(self) -> Guard:
        detector, classifier = self.detector(), self.classifier()
        from scoreguard.guard import Guard

        return Guard.attach(detector, classifier, self.views or (), self.robust())


@dataclass(frozen=True, kw_only=True)
class Watching:
    monitor: Annotated[bool, Option("--monitor", help="Judge the stream and its callers too.")] = (
        False
    )
    store: Annotated[
        str | None,
        Option(help="valkey://HOST:PORT, or a file for its state. Also SCOREGUARD_STORE."),
    ] = None
    exempt: Annotated[
        list[str] | None,
        Option(help="A caller whose near-copies are honest. Repeat it for several."),
    ] = None
    alarm_rate: Annotated[
        float | None, Option(help="The chance of ever alarming on an honest caller: 0.001.")
    ] = None
    honest_share: Annotated[
        float | None, Option(help="The most of their images with a p-value up to 2%: 0.2.")
    ] = None
    alarm_seconds: Annotated[float | None, Option(help="How long an alarm lasts: a day.")] = None
    max_entries: Annotated[int | None, Option(help="Queries to remember: 100,000.")] = None
    max_age: Annotated[float | None, Option(help="Seconds to remember one: a week.")] = None

    def __post_init__(self) -> None:
        if not self.monitor and (given := self._given):
            raise InputError(
                f"--{next(iter(given)).replace('_', '-')} has a use only with --monitor"
            )

    @property
    def _given(self) -> Any:
        return {k: v for k, v in vars(self).items() if k != "monitor" and v not in (None, [])}

    def around(self, guard: Guard) -> Monitor:
        from scoreguard.monitor.monitor import Monitor

        return Monitor(guard, **{"store": os.environ.get("SCOREGUARD_STORE") or None} | self._given)


@dataclass(frozen=True, kw_only=True)
class Run:
    out: Folder
    data: Data = None
    labels: Labels = True
    seed: Seed = 0
    overwrite: Overwrite = False

    @property
    def images(self) -> str:
        return required(self.data, "--data")

    @property
    def keywords(self) -> Any:
        return {
            "out": self.out,
            "use_labels": self.labels,
            "seed": self.seed,
            "overwrite": self.overwrite,
        }


def spread(command: Callable[..., None]) -> Callable[..., None]:
    """Show typer each field of a parameter that is a dataclass as an option of its own."""
    own: Any = inspect.signature(command).parameters.values()
    kinds: Any = {p.name: p.annotation for p in own if is_dataclass(p.annotation)}
    groups = {name: inspect.signature(kind) for name, kind in kinds.items()}

    @wraps(command)
    def gathered(**given: Any) -> None:
        for name, group in groups.items():
            given[name] = kinds[name](**{k: given.pop(k) for k in group.parameters})
        command(**given)

    flat = [
        q for p in own for q in (groups[p.name].parameters.values() if p.name in groups else [p])
    ]
    vars(gathered)["__signature__"] = inspect.Signature(
        [p.replace(kind=p.KEYWORD_ONLY) for p in flat]
    )
    gathered.__annotations__ = {p.name: p.annotation for p in flat}
    return gathered


def _names(text: str) -> list[str]:
    is_list = "," in text and not (len(text) < 250 and Path(text).is_file())
    parts = (
        text.split(",") if is_list else Path(text).read_text("utf-8-sig", "replace").splitlines()
    )
    return [name.strip() for name in parts if name.strip()]
