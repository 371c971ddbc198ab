"""Figure 1: a few images under each attack, titled with what the network calls them."""

from pathlib import Path

from matplotlib.figure import Figure

from scoreguard.attacks.driver import AttackResult, Sample, run
from scoreguard.attacks.registry import from_settings
from scoreguard.files import atomic
from scoreguard.images.image_set import ImageSet
from scoreguard.models.classifier import Classifier
from scoreguard.paper.networks import CLASSES
from scoreguard.records import Scalars


def draw_figure(
    classifier: Classifier, images: ImageSet, attacks: dict[str, Scalars], path: Path
) -> None:
    sample = Sample.read(classifier, images, None)
    rows: dict[str, Sample | AttackResult] = {"Original": sample}
    rows |= {name: run(from_settings(settings), sample) for name, settings in attacks.items()}
    figure = Figure(figsize=(1.2 * len(images), 1.35 * len(rows)), layout="constrained")
    grid = figure.subplots(len(rows), len(images), subplot_kw={"xticks": [], "yticks": []})
    for (name, shown), line in zip(rows.items(), grid, strict=True):
        line[0].set_ylabel(name)
        for axes, image, logits in zip(line, shown.images, shown.logits, strict=True):
            axes.imshow(image.permute(1, 2, 0).numpy())
            axes.set_title(CLASSES[int(logits.argmax())], fontsize=9)
    with atomic(path) as partial:
        figure.savefig(partial, format="png", dpi=120)
