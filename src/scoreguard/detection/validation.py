"""Setting the gates, and keeping those that help on fitting images that trained no network."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from scoreguard.detection.gates import COPY, SCORES, Columns, Gate, joined, scores_of, validates
from scoreguard.detection.methods import Method
from scoreguard.detection.search import low_alarm_recall
from scoreguard.detection.svm import Tuning
from scoreguard.detection.training import FEWEST_ROWS, in_blocks, weighted_rows
from scoreguard.scores.kinds import Array
from scoreguard.scores.table import ScoreTable

_TRANSFER_WEIGHT = 1 / 3
_LOG_ODDS_CENTRE = -2.0
"""A network's own log-odds are taken at their word. Ranked among clean images instead, a shift from
very clean to fairly clean, as by another camera, would count as much as an attack."""
_SCALE_BESIDE_COPY = 2 / 3
"""A copy about doubles the threshold, and often believes a transferred attack. So the texture,
which alone catches those, has to count for more."""
_VETO_ALARMS = ((0.04, 0.02), (0.025, 0.035))
"""Of 5% false alarms, those of the copy alone and those of the sum, which overlap. An attacker who
quiets every other gate still has to stay under the first."""
_TOLERATED_LOSS, _CHANCE_IMAGES = 0.01, 2.5
"""Few clean images cannot show a small loss, since one of them moves the threshold by more."""


def validated_gates(
    table: ScoreTable, method: Method, tuning: Tuning, networks: Mapping[str, Mapping[str, Array]]
) -> dict[str, Gate]:
    """Gates for the fitting rows in `table`, or none if the scores alone do as well."""
    table = table[table.success & table.is_finite]
    held, rest = (table[validates(table.source) == side] for side in (True, False))
    counts = [rows.sum() for part in (held, rest) for rows in (part.is_clean, part.is_attacked)]
    if min(counts) < FEWEST_ROWS:
        return {}
    features, rule = method.train(rest, tuning)
    own = in_blocks(lambda logits: rule(features(logits)), held.logits)
    # A transferred attack leaves the scores as an honest image's, and few fitting attacks do.
    unmoved = np.where(held.is_attacked, np.resize(own[held.is_clean], len(own)), own)
    scores = {**scores_of(held.gates, held.logits), SCORES: own}
    rows = weighted_rows(held, own[:, None])

    def quality(gates: Mapping[str, Gate]) -> float:
        real, transferred = (
            low_alarm_recall(rows, joined(gates, {**scores, SCORES: each}), tuning.fpr)
            for each in (own, unmoved)
        )
        return real + _TRANSFER_WEIGHT * transferred

    first = {SCORES: _logistic(own[held.is_clean], 0.5, 0.9, least_range=0.1)}
    gates = first | {
        k: Gate(_LOG_ODDS_CENTRE, _log_odds_scale(tuning.fpr), network=v)
        for k, v in networks.items()
        if k != COPY
    }
    gates = gates if len(gates) > 1 and (tuning.keeps_gates or quality(gates) > quality({})) else {}
    if COPY not in networks:
        return gates
    # The copy was trained on none of the fitting images, so all of them can set its gate.
    doubts = scores_of(table.gates, table.logits)[COPY][table.is_clean]
    copy = replace(_logistic(doubts, 0.85, 0.96, least_range=1e-6), network=networks[COPY])
    louder = {
        name: replace(gate, scale=_log_odds_scale(tuning.fpr, _SCALE_BESIDE_COPY))
        for name, gate in gates.items()
        if name != SCORES
    }
    summed = first | louder | {COPY: copy}
    return _with_veto(summed, held, scores, gates, tuning.keeps_gates)


def _log_odds_scale(fpr: float, usual: float = 1) -> float:
    """A network is very sure of one clean image in a thousand. At their word, those few would set
    a low rate's threshold above all that the scores can say."""
    return float(np.interp(np.log10(fpr), [-3, -2], [1.8, usual]))


def _with_veto(
    summed: dict[str, Gate],
    held: ScoreTable,
    scores: Columns,
    without: dict[str, Gate],
    keeps: bool,
) -> dict[str, Gate]:
    """With the copy's strongest veto that costs next to no detection, or else `without` it."""
    # Where noise has changed the model's label, the copy is right to doubt it.
    counted = held.is_clean | held.is_attacked | (held.logits[:, 0].argmax(axis=1) == held.label)
    held, scores = held[counted], {name: values[counted] for name, values in scores.items()}
    rows, clean = (
        weighted_rows(held, scores[SCORES][:, None]),
        joined(summed, scores)[held.is_clean],
    )
    tolerance = max(_TOLERATED_LOSS, _CHANCE_IMAGES / len(clean))
    least = low_alarm_recall(rows, joined(without, scores)) - tolerance
    vetoes = [
        max(float(np.nanquantile(clean, 1 - rest) + np.log(own)), 0) for own, rest in _VETO_ALARMS
    ]
    for veto in (*vetoes, 0.0):
        trial = summed | {COPY: replace(summed[COPY], veto=veto)}
        if keeps or low_alarm_recall(rows, joined(trial, scores)) >= least:
            return trial
    return without


def _logistic(clean: Array, low: float, high: float, least_range: float) -> Gate:
    """The gate whose logistic distribution has two of the clean scores' quantiles."""
    near, far = np.nanquantile(clean, [low, high]).tolist()
    start, end = (np.log(share / (1 - share)).item() for share in (low, high))
    scale = max(far - near, least_range) / (end - start)
    return Gate(near - start * scale, scale)
