"""The paper's experiment: train what is missing, attack in floating point, and keep the scores."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import structs

from scoreguard.attacks.registry import Wanted, read_attacks
from scoreguard.detection.methods import METHODS
from scoreguard.errors import InputError, OutputError
from scoreguard.files import PathLike
from scoreguard.generation.run_folder import SCORES, open_run
from scoreguard.generation.scoring import Plan, generate
from scoreguard.generation.settings import Settings
from scoreguard.generation.survey import survey_images
from scoreguard.images.image_set import ImageSet
from scoreguard.images.sources import open_images, open_training_images
from scoreguard.models.classifier import Classifier
from scoreguard.models.context import choose_device, neutral
from scoreguard.paper import tables
from scoreguard.paper.figure import draw_figure
from scoreguard.paper.networks import CLASSES, MEAN, STD, network
from scoreguard.paper.published import ATTACKS, NETWORKS, networks
from scoreguard.paper.training import train
from scoreguard.records import Json, Scalars, to_json
from scoreguard.scores.table import FIT, TEST, ScoreTable

FIGURE = "figure1.png"
_FEWEST_IMAGES = 20


@dataclass(frozen=True)
class Scale:
    """How much of the experiment to run for one network. The defaults are the paper's.

    >>> paper.Scale(images=500, boundary_steps=1000).bim_steps
    100
    """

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
) -> Json:
    """Write Tables 1 to 3 and Figure 1 to `out`, and return the tables. The same call resumes.

    Args:
        data: CIFAR-10, with a training split if a network has to be trained.
        weights: A folder with NAME.safetensors or NAME.pt for the networks that are trained.
        scale: By default what two cores can do; `Scale()` is the paper's.
        eight_bit: Make the attacks survive rounding to 8 bits, which the paper's need not.

    >>> scale = paper.Scale(40, 40, 5, bim_steps=2, cw_rounds=2, epochs=1, training_images=40)
    >>> list(paper.reproduce("run-paper", ["resnet18"], data=tiny_cifar, scale=scale)["networks"])
    ['resnet18']
    """
    models = networks(models)
    if weights is not None and not Path(weights).is_dir():
        raise InputError(f"the weights folder {weights} does not exist")
    with open_run(out, (*tables.OUTPUTS, FIGURE), overwrite=overwrite) as folder:
        images, scored = open_images(data), {}
        for name in models:
            size = scale or _TWO_CORES[name]
            protocol = {"network": name, **asdict(size), "eight_bit": eight_bit, "seed": seed}
            training = {key: protocol.pop(key) for key in ("epochs", "training_images", "grow")}
            given = [Path(weights) / f"{name}.{end}" for end in ("safetensors", "pt") if weights]
            if path := next(filter(Path.exists, given), None):
                training = {}
            elif not (path := Path(out) / name / _weights_name(size, seed)).exists():
                subset = open_training_images(data).sample(size.training_images, seed)
                recipe: Any = {"epochs": size.epochs, "grow": size.grow, "seed": seed}
                train(name, subset, path, **recipe, device=choose_device(device), show=progress)
            classifier = Classifier(
                network(name), weights=path, mean=MEAN, std=STD, class_names=CLASSES, device=device
            )
            settings = Settings(
                seed, size.images, out=Path(out) / name, overwrite=overwrite, progress=progress
            )
            scored[name] = _score_table(classifier, images, protocol, training, settings)
        result = tables.compute(scored)
        sample = images.sample(8, seed)  # Figure 1 shows ResNet18, or else the last of the others.
        figure = partial(draw_figure, classifier, sample, scored[name].provenance.attacks)
        folder.publish({**tables.outputs(result), FIGURE: figure})
    return to_json(result)


def _weights_name(size: Scale, seed: int) -> str:
    """Another recipe must not find these weights and take them for its own."""
    subset = "" if size.training_images == Scale.training_images else f"-on-{size.training_images}"
    return f"weights-{size.epochs}-epochs{subset}{'-grown' * size.grow}-seed-{seed}.safetensors"


def _score_table(
    classifier: Classifier,
    everything: ImageSet,
    protocol: Scalars,
    training: Scalars,
    settings: Settings,
) -> ScoreTable:
    """One network's score table: read from its folder if it was finished with this protocol."""
    runner, images = (
        classifier.runner_for(everything),
        everything.sample(settings.limit, settings.seed),
    )
    survey, path = (
        survey_images(images, classifier, runner, settings),
        Path(settings.out or "", SCORES),
    )
    if len(survey) < _FEWEST_IMAGES or not survey.is_labelled:
        raise InputError(f"the experiment needs at least {_FEWEST_IMAGES} labelled images")
    data = int(np.bitwise_xor.reduce(survey.digests))
    protocol = {**protocol, "weights": classifier.weights_digest(), "data": data}
    if path.exists():
        finished = ScoreTable.read(path)
        if protocol.items() <= (finished.provenance.protocol or {}).items():
            return finished
        if not settings.overwrite:
            raise OutputError(
                f"{path} was made with other weights, data or settings; "
                "choose another folder, or replace it with --overwrite (overwrite=True)"
            )
    order = np.random.default_rng(settings.seed).permutation(len(survey))
    # A rate near one half is the hardest to estimate, and FGSM the cheapest to try.
    few, wanted = max(len(survey) // 10, 100), _attacks(protocol, len(survey))
    counts = len(survey), 2 * few, few, few
    plan = Plan(wanted, METHODS["views"], 4, rare=(), as_in_paper=True, tuning_counts=counts)
    with open_run(settings.out, (SCORES,), overwrite=settings.overwrite) as folder:
        table = generate(
            survey, np.where(order < 0.8 * len(survey), FIT, TEST), plan, folder, settings
        ).table
        # Last, so that a resumed run does not classify every test image again.
        if len(images) < len(everything):
            survey = survey_images(everything, classifier, runner, settings)
        made = structs.replace(
            table.provenance, protocol=protocol | training, accuracy=survey.accuracy
        )
        table = replace(table, provenance=made)
        folder.publish({SCORES: table.write})
    return table


def _attacks(protocol: Any, images: int) -> Wanted:
    text = "fgsm,bim:steps={bim_steps},boundary:steps={boundary_steps},cw:rounds={cw_rounds}"
    texts = [
        f"{each}:quantize={protocol['eight_bit']}" for each in text.format(**protocol).split(",")
    ]
    recipes = zip(ATTACKS, read_attacks(texts, protocol["seed"]).recipes, strict=True)
    shares = {"Boundary": min(protocol["boundary_images"] / images, 1)}
    return Wanted(
        [replace(r, name=name, is_bounded=False, share=shares.get(name, 1)) for name, r in recipes]
    )
