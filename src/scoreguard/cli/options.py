"""Options that several commands share, and turning them into objects."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from scoreguard.errors import InputError

if TYPE_CHECKING:
    from scoreguard.models.classifier import Classifier
    from scoreguard.pipeline.guard import Guard

DetectorFile = Annotated[Path, Argument(metavar="DETECTOR", help="A detector.safetensors file.")]
Model = Annotated[
    str | None,
    Option(
        help="file.py:function, package.module:function, timm:NAME, hf:NAME, "
        "or a .pt2, TorchScript or .onnx file."
    ),
]
Weights = Annotated[Path | None, Option(help="A state_dict to load into the model.")]
Device = Annotated[str | None, Option(help="cpu, cuda or mps. Chosen automatically.")]
Preprocess = Annotated[
    str | None,
    Option(help="file.py:function, your service's way from a PIL image to the model's input."),
]
Mean = Annotated[str | None, Option(help="The model's normalisation, such as 0.485,0.456,0.406.")]
Std = Annotated[str | None, Option(help="The model's normalisation, such as 0.229,0.224,0.225.")]
Size = Annotated[str | None, Option(help="The model's input size, such as 224 or 96x128 (HxW).")]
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
    Option(help="default, standard, paper, or a list such as fgsm,pgd:8/255,cw:confidence=5."),
]
Adversarial = Annotated[
    str | None, Option(help="Your own attacked images or, with --scores, scores.")
]
Scores = Annotated[
    Path | None, Option(help="A score table (CSV, parquet, .npy) in place of a model.")
]
NewRate = Annotated[float | None, Option(help="A false-alarm rate in place of the detector's own.")]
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


def numbers(text: str | None) -> list[float] | None:
    from scoreguard.pipeline.mixture import parse_number

    return None if text is None else [parse_number(part) for part in text.replace(",", " ").split()]


def classifier(
    model: str | None,
    weights: Path | None,
    device: str | None,
    preprocess: str | None,
    mean: str | None = None,
    std: str | None = None,
    size: str | None = None,
    class_names: str | None = None,
) -> "Classifier":
    required(model, "--model")
    from scoreguard.models.classifier import Classifier

    sides = [int(side) for side in numbers(size and size.lower().replace("x", ",")) or ()]
    if len(sides) > 2:
        raise InputError(f"--size is one number or HEIGHTxWIDTH, not {size}")
    return Classifier(
        model,
        weights=weights,
        device=device,
        preprocess=preprocess,
        mean=numbers(mean),
        std=numbers(std),
        size=(sides[0], sides[-1]) if sides else None,
        class_names=None if class_names is None else _names(class_names),
    )


def guard(
    detector: Path,
    model: str | None,
    weights: Path | None,
    device: str | None,
    preprocess: str | None,
    fpr: float | None = None,
) -> "Guard":
    from scoreguard.detection.detector import Detector

    loaded = Detector.load(detector).with_fpr(fpr)
    required(model, "--model")
    from scoreguard.pipeline.guard import Guard

    return Guard.attach(loaded, classifier(model, weights, device, preprocess))


def _names(text: str) -> list[str]:
    is_list = "," in text and not (len(text) < 250 and Path(text).is_file())
    parts = (
        text.split(",") if is_list else Path(text).read_text("utf-8-sig", "replace").splitlines()
    )
    return [name.strip() for name in parts if name.strip()]
