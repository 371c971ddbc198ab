"""Fitting on a table of scores, with no model and no torch."""

from scoreguard.detection.detector import Detector
from scoreguard.detection.methods import Method, method_for
from scoreguard.detection.splits import split_table
from scoreguard.detection.svm import Tuning
from scoreguard.evaluation.measuring import fit_beside_baselines
from scoreguard.files import PathLike
from scoreguard.generation.run_folder import FIT_OUTPUTS, open_run
from scoreguard.records import Json, to_json
from scoreguard.report.publishing import publish
from scoreguard.scores.pairing import combine
from scoreguard.scores.protection import Protect, protecting
from scoreguard.scores.user_tables import open_scores


def fit_scores(
    scores: PathLike,
    adversarial: PathLike | None = None,
    *,
    method: str | Method = "views",
    fpr: float = 0.05,
    seed: int = 0,
    protect: Protect = None,
    out: PathLike | None = None,
    overwrite: bool = False,
) -> tuple[Detector, Json]:
    """Fit and measure a detector on a score table, and return it with its metrics.

    `scores` holds clean and attacked rows or, with `adversarial`, the clean rows alone.

    >>> detector, metrics = scoreguard.fit_scores(clean_scores, attacked_scores, method="margin")
    >>> list(metrics["methods"])
    ['margin', 'paper', 'views']
    """
    method = method_for(method)
    with open_run(out, FIT_OUTPUTS, overwrite=overwrite) as folder:
        folder.spare([scores, adversarial])
        given = (
            open_scores(scores, labelled=True)
            if adversarial is None
            else combine(scores, adversarial)
        )
        table = protecting(split_table(given, fpr, seed, test=True), protect)
        detector, metrics = fit_beside_baselines(table, method, fpr, Tuning(seed))
        publish(folder, table, metrics, list, detector)
    return detector, to_json(metrics)
