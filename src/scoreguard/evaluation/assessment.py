"""What a report needs the model for: sample attacks, other readings, and facts about it."""

from functools import partial

import numpy as np
from msgspec.structs import replace

from scoreguard.attacks.driver import run
from scoreguard.evaluation.cost import model_and_check
from scoreguard.evaluation.metrics import Example, Metrics, ModelFacts
from scoreguard.evaluation.rates import rate
from scoreguard.generation.scoring import Scored
from scoreguard.generation.survey import Survey
from scoreguard.images.readings import has_several
from scoreguard.scores.sides import COMMON, sides_of
from scoreguard.scores.table import TEST
from scoreguard.views.readings import Checker


def completed(metrics: Metrics, checker: Checker, scored: Scored) -> Metrics:
    """The score table's metrics, with what only the model and the files can show."""
    images, own = scored.survey.images, metrics.own
    rows = scored.survey.rows[scored.parts == TEST].tolist()
    found = images.each(partial(has_several, frame=checker.runner.frame), rows)
    if rows := [row for row, (answer, _) in zip(rows, found, strict=True) if answer]:
        alarms = rate(checker.files(images, rows).flagged)
        own = replace(own, false_alarms_after={**own.false_alarms_after, "readings": alarms})
    facts, methods = _model_facts(checker, scored.survey), {**metrics.methods, metrics.method: own}
    return replace(
        metrics, methods=methods, model=facts, notices=[*scored.notices, *metrics.notices]
    )


def gallery(checker: Checker, scored: Scored) -> list[Example]:
    """One success of each attack in the test part, made again since shards keep no pixels."""
    table, survey, examples = scored.table, scored.survey, []
    for turn, recipe in enumerate(scored.recipes):
        tried = (table.attack == recipe.name) & (table.part == TEST)
        sources = table.source[tried & table.success & sides_of(table)[recipe.side or COMMON]]
        if not len(sources):
            continue
        sample = survey.sample(np.searchsorted(survey.rows, sources[[turn % len(sources)]]))
        result = run(recipe.attack, sample)
        if result.success[0]:  # The table's success may have been that of a copy.
            pixels = sample.images[0].numpy(), result.images[0].numpy()
            verdict = checker.pixels(result.images.numpy())[0]
            names = map(table.provenance.class_name, (int(sample.labels[0]), verdict.label))
            examples.append(
                Example(recipe.name, *pixels, next(names), next(names), verdict.flagged)
            )
    return examples


def _model_facts(checker: Checker, survey: Survey) -> ModelFacts:
    runner, (model, check) = checker.runner, model_and_check(checker, survey)
    return ModelFacts(
        name=survey.classifier.name,
        accuracy=survey.accuracy,
        output=runner.output,
        has_gradients=runner.has_gradients,
        device=str(runner.device),
        model_milliseconds=model,
        check_milliseconds=check,
    )
