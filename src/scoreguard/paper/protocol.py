"""The paper's experiment: train what is missing, attack in floating point, and keep the scores."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from scoreguard.data.image_set import ImageSet
from scoreguard.data.sources import open_images, open_training_images
from scoreguard.detection.splits import FIT, TEST
from scoreguard.detection.table import ScoreTable
from scoreguard.errors import InputError, OutputError
from scoreguard.files import PathLike
from scoreguard.models.classifier import Classifier
from scoreguard.models.context import choose_device, neutral
from scoreguard.paper import tables
from scoreguard.paper.figure import draw_figure
from scoreguard.paper.networks import CLASSES, MEAN, STD, network
from scoreguard.paper.published import ATTACKS, NETWORKS, networks
from scoreguard.paper.training import train
from scoreguard.pipeline import mixture
from scoreguard.pipeline.generation import Generation
from scoreguard.pipeline.run_folder import SCORES, open_run
from scoreguard.pipeline.shards import local_workers
from scoreguard.pipeline.survey import survey

FIGURE = "figure1.png"
_FEWEST_IMAGES = 20


@dataclass(frozen=True)
class Scale:
    """How much of the experiment to run for one network. The defaults are the paper's."""

    images: int = 10_000
    boundary_images: int = 10_000
    boundary_steps: int = 25_000
    bim_steps: int = 100
    cw_rounds: int = 12
    epochs: int = 30
    training_images: int = 50_000
    grow: bool = False
    """Train at half width for all but the last steps, which takes about a quarter of the time."""


_TWO_CORES = {
    "vgg19_bn": Scale(1000, 300, 300, epochs=9, grow=True),
    "googlenet": Scale(500, 200, 150, epochs=7, grow=True),
    "resnet18": Scale(2000, 400, 500, epochs=10, grow=True),
}


@neutral()
def reproduce(
    out: PathLike,
    models: Sequence[str] = tuple(NETWORKS),
    *,
    data: Any = "cifar10",
    weights: PathLike | None = None,
    scale: Scale | None = None,
    eight_bit: bool = False,
    seed: int = 0,
    device: str | None = None,
    overwrite: bool = False,
    progress: bool = True,
) -> dict[str, Any]:
    """Write Tables 1 to 3 and Figure 1 to `out`, and return the tables. The same call resumes.

    Args:
        data: CIFAR-10, with a training split if a network has to be trained.
        weights: A folder with NAME.safetensors or NAME.pt for the networks that are trained.
        scale: By default what two cores can do; `Scale()` is the paper's.
        eight_bit: Make the attacks survive rounding to 8 bits, which the paper's need not.
    """
    models = networks(models)
    if weights is not None and not Path(weights).is_dir():
        raise InputError(f"the weights folder {weights} does not exist")
    with open_run(out, (*tables.OUTPUTS, FIGURE), overwrite=overwrite) as folder:
        images, scored = open_images(data), {}
        # Figure 1 shows ResNet18, or else the last of the others.
        for name in models:
            size = scale or _TWO_CORES[name]
            settings = {"network": name, **asdict(size), "eight_bit": eight_bit, "seed": seed}
            training = {key: settings.pop(key) for key in ("epochs", "training_images", "grow")}
            given = [Path(weights) / f"{name}.{end}" for end in ("safetensors", "pt") if weights]
            if path := next(filter(Path.exists, given), None):
                training = {}
            elif not (path := Path(out) / name / _weights_name(size, seed)).exists():
                train(
                    name,
                    open_training_images(data).sample(size.training_images, seed),
                    path,
                    epochs=size.epochs,
                    grow=size.grow,
                    seed=seed,
                    device=choose_device(device),
                    show=progress,
                )
            classifier = Classifier(
                network(name), weights=path, mean=MEAN, std=STD, class_names=CLASSES, device=device
            )
            scored[name] = _scores(
                classifier, images, settings, training, Path(out) / name, overwrite, progress
            )
        result = tables.compute(scored)
        sample = images.sample(8, seed)
        figure = partial(draw_figure, classifier, sample, scored[name].info["attacks"])
        folder.publish({**tables.outputs(result), FIGURE: figure})
    return result


def _weights_name(size: Scale, seed: int) -> str:
    """Another recipe must not find these weights and take them for its own."""
    subset = "" if size.training_images == Scale.training_images else f"-on-{size.training_images}"
    return f"weights-{size.epochs}-epochs{subset}{'-grown' * size.grow}-seed-{seed}.safetensors"


def _scores(
    classifier: Classifier,
    everything: ImageSet,
    settings: dict[str, Any],
    training: dict[str, Any],
    out: Path,
    overwrite: bool,
    show: bool,
) -> ScoreTable:
    """One network's score table: read from `out` if it was finished with these settings."""
    seed, runner = settings["seed"], classifier.runner_for(everything)
    images = everything.sample(settings["images"], seed)
    seen = survey(images, runner, CLASSES, show=show)
    if len(seen) < _FEWEST_IMAGES or not seen.is_labelled:
        raise InputError(f"the experiment needs at least {_FEWEST_IMAGES} labelled images")
    made_from = {
        **settings,
        "weights": classifier.weights_digest(),
        "data": int(np.bitwise_xor.reduce(seen.digests)),
    }
    if (out / SCORES).exists():
        finished = ScoreTable.read(out / SCORES)
        if made_from.items() <= finished.info.get("protocol", {}).items():
            return finished
        if not overwrite:
            raise OutputError(
                f"{out / SCORES} was made with other weights, data or settings; "
                "choose another folder, or replace it with --overwrite (overwrite=True)"
            )
    order = np.random.default_rng(seed).permutation(len(seen))
    parts = np.where(order < 0.8 * len(seen), FIT, TEST)
    with open_run(out, (SCORES,), overwrite=overwrite) as folder:
        generation = Generation(
            runner, seen, parts, None, folder, local_workers(runner), seed, show, as_in_paper=True
        )
        wanted = _recipes(settings, settings["boundary_images"] / len(seen))
        generation.claim(classifier, wanted, method="reproduce")
        # A rate near one half is the hardest to estimate, and FGSM the cheapest to try.
        few = max(len(seen) // 10, 100)
        recipes = generation.recipes(wanted, FIT, counts=(len(seen), 2 * few, few, few))
        table = generation.table_with_views(recipes, 4)
        # Last, so that a resumed run does not classify every test image again.
        is_all = len(images) == len(everything)
        whole = seen if is_all else survey(everything, runner, CLASSES, show=show)
        info = {**table.info, "protocol": made_from | training, "accuracy": whole.accuracy}
        table = replace(table, info=info)
        folder.publish({SCORES: table.write})
    return table


def _recipes(settings: dict[str, Any], boundary_share: float) -> mixture.Wanted:
    texts = (
        "fgsm",
        f"bim:steps={settings['bim_steps']}",
        f"boundary:steps={settings['boundary_steps']}",
        f"cw:rounds={settings['cw_rounds']}",
    )
    quantize = str(settings["eight_bit"]).lower()
    recipes = mixture.parse([f"{text}:quantize={quantize}" for text in texts], settings["seed"])
    return mixture.Wanted(
        [
            replace(
                recipe,
                name=name,
                is_bounded=False,
                share=min(boundary_share, 1) if name == "Boundary" else 1,
            )
            for name, recipe in zip(ATTACKS, recipes, strict=True)
        ]
    )
