"""Writing attacked images to a folder."""

from dataclasses import replace
from typing import Any, Unpack

import numpy as np

from scoreguard.attacks.mixture import tuned_settings
from scoreguard.attacks.registry import Attacks, read_attacks
from scoreguard.attacks.transfer import Transfer
from scoreguard.errors import InputError
from scoreguard.files import PathLike
from scoreguard.generation.attacked_files import MANIFEST, AttackedFiles
from scoreguard.generation.run_folder import open_run
from scoreguard.generation.settings import JobOptions, Settings
from scoreguard.generation.survey import open_clean, survey_clean
from scoreguard.models.classifier import as_classifier
from scoreguard.models.context import neutral
from scoreguard.models.surrogate import as_classifiers
from scoreguard.records import Json, to_json
from scoreguard.scores.sides import rare_classes


@neutral()
def write_attacked(
    model: Any,
    images: Any,
    out: PathLike,
    attack: Attacks | None = None,
    *,
    labels: Any = None,
    surrogates: Any = None,
    limit: int | None = None,
    seed: int = 0,
    **options: Unpack[JobOptions],
) -> list[Json]:
    """Attack the correctly classified images, and save each success as a PNG in `out`.

    The attack is by default PGD or, with `surrogates`, `Transfer` from their ensemble.
    Returns the rows of `out/attacks.csv`, one for each image that was attacked.

    >>> [row["file"] for row in scoreguard.write_attacked(model, images[:2], "attacked", "ddn")]
    ['000000-0.png', '000001-1.png']
    """
    settings, models = Settings(seed, limit, **options), as_classifiers(surrogates)
    wanted = read_attacks(
        ("transfer" if models else "pgd") if attack is None else attack, seed, models
    )
    if wanted.has_default or len(wanted.recipes) != 1 or not wanted.recipes[0].attack.quantize:
        raise InputError(
            "name exactly one attack, and leave quantize on, since PNG files hold 8 bits"
        )
    if models and not isinstance(wanted.recipes[0].attack, Transfer):
        raise InputError("surrogates have a use only with the attack transfer")
    with open_run(out, [MANIFEST], overwrite=settings.overwrite) as folder:
        classifier, (recipe,) = as_classifier(model), wanted.recipes
        clean = open_clean(images, labels, classifier.inputs.channels, settings)
        survey = survey_clean(clean, classifier, classifier.runner_for(clean), settings)
        files = AttackedFiles(survey, folder)
        some = np.random.default_rng(seed).permutation(len(survey))[: 2 * survey.runner.batch_size]
        changes = tuned_settings(
            recipe, survey.sample(np.sort(some)), bool(rare_classes(survey.labels))
        )
        return to_json(files.write(replace(recipe.attack, **changes), settings.progress))
