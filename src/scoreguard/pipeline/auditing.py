"""The audit: what gets past a detector when the attacker knows about it."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from scoreguard.attacks import FGSM
from scoreguard.detection.sides import rare_classes
from scoreguard.detection.splits import fewest_images
from scoreguard.errors import InputError, ModelError
from scoreguard.files import PathLike, write_bytes, write_json
from scoreguard.models.context import neutral
from scoreguard.pipeline.evasion.campaign import Campaign
from scoreguard.pipeline.evasion.opponent import Opponent
from scoreguard.pipeline.fitting import fit
from scoreguard.pipeline.guard import Guard
from scoreguard.pipeline.run_folder import AUDIT_OUTPUTS, open_run
from scoreguard.pipeline.shards import view_logits
from scoreguard.pipeline.survey import Survey
from scoreguard.report.page import render_audit
from scoreguard.terminal import notify

EPSILONS = tuple(level / 255 for level in (1, 2, 4, 8, 16))
_ATTACKER_IMAGES = 500


@neutral()
def audit(
    guard: Guard,
    images: Any,
    labels: Any = None,
    *,
    epsilons: Sequence[float] = EPSILONS,
    limit: int = 100,
    steps: int = 40,
    seed: int = 0,
    attacker_guard: Guard | None = None,
    use_labels: bool = True,
    out: PathLike | None = None,
    overwrite: bool = False,
    progress: bool = True,
) -> dict[str, Any]:
    """The share of correctly classified images that end up misclassified and unflagged.

    Args:
        epsilons: The attacker's L-infinity budgets.
        limit: How many images to attack.
        steps: Gradient steps for each attack at each budget.
        attacker_guard: The detector of the attacker who fits their own. By default one is fitted
            on up to 500 of `images`, with the same views.
    """
    budgets = sorted({FGSM(epsilon=float(epsilon)).epsilon for epsilon in epsilons})
    if not budgets or min(limit, steps) < 1:
        raise InputError("an audit needs at least one epsilon, one image and one step")
    if not guard.runner.has_gradients:
        raise ModelError(
            "an audit needs the model's gradients; without them it would understate the risk"
        )
    with open_run(out, AUDIT_OUTPUTS, overwrite=overwrite) as folder:
        rare = guard.detector.info.get("rare")
        # It takes many images to find enough of a rare class.
        source = guard.open(images, labels).sample(
            (25 if rare else 2) * limit + _ATTACKER_IMAGES, seed
        )
        seen = guard.survey(source, use_labels=use_labels, show=progress)
        order = np.random.default_rng(seed).permutation(len(seen))
        rare = rare or rare_classes(seen.labels)
        victims = np.sort(seen.balanced(seen.correct, rare, seed)[:limit])
        if not len(victims):
            raise InputError(
                "the model classifies none of these images correctly, so none can be attacked"
            )
        # The attacker has images of their own, and may as well add the victims' originals.
        theirs = np.sort(order[::-1][:_ATTACKER_IMAGES])
        copy = attacker_guard or _fit_copy(guard, seen, theirs, seed, progress)
        opponent = _opponent(guard, seen, theirs, is_copy=False)
        campaign = Campaign(
            guard,
            opponent,
            _opponent(copy, seen, theirs, is_copy=True) if copy else None,
            budgets,
            steps,
            True,
            seed,
        )
        result = campaign.run(seen, victims, rare, progress)
        folder.publish(
            {
                "audit.json": partial(write_json, content=result),
                "audit.html": lambda path: write_bytes(path, render_audit(result).encode()),
            }
        )
    return result


def _fit_copy(guard: Guard, seen: Survey, chosen: Any, seed: int, show: bool) -> Guard | None:
    needed = fewest_images(0.05)
    if len(chosen) < needed:
        notify(f"The attacker who fits a detector needs {needed} images, and is left out.")
        return None
    return fit(
        guard.classifier.bound(guard.runner.frame, guard.runner.adapter.normalisation),
        seen.images.subset(seen.rows[chosen]),
        seen.labels[chosen],
        guard.detector.method,
        seed=seed + 1,
        views=guard.views,  # They are no secret: there are few, and reports name them.
        audit=False,
        progress=show,
    )


def _opponent(guard: Guard, seen: Survey, chosen: Any, *, is_copy: bool) -> Opponent:
    batches = seen.images.batches(guard.runner.frame, guard.runner.batch_size, seen.rows[chosen])
    logits = np.concatenate(
        [view_logits(guard.runner, guard.views, batch.pixels) for batch in batches]
    )
    return Opponent.of(guard, logits, is_copy=is_copy)
