"""Rates by attacker, on a table whose answers can be counted by hand."""

from dataclasses import replace

import material
import numpy as np
import pytest

from scoreguard.evaluation.measuring import measure
from scoreguard.report.page import render
from scoreguard.report.text import summary
from scoreguard.scores.provenance import Provenance
from scoreguard.scores.table import ScoreTable

# An attack's kind, and how many of its attempts are caught, pass, and fail to fool the model.
COUNTS = {
    "weak": ("fgsm", 10, 0, 0),
    "strong": ("pgd", 20, 20, 10),
    "moved": ("transfer", 2, 8, 30),
    "hopeless": ("square", 0, 0, 5),
    "mine": ("my_function", 9, 1, 0),
}


def measured(detector, names):
    clean, attacked = material.scores(200, seed=3)
    passing = clean[detector.check(clean).p_value.argmax()]
    caught = attacked[detector.check(attacked).score.argmax()]
    tables = [ScoreTable.of(clean[:, None], np.arange(200), "test", "clean")]
    for name in names:
        counts = COUNTS[name][1:]
        logits = np.repeat([caught, passing, passing], counts, axis=0)[:, None]
        success = np.repeat([True, True, False], counts)
        tables.append(ScoreTable.of(logits, np.arange(len(logits)), "test", name, success=success))
    made = Provenance(attacks={name: {"attack": COUNTS[name][0]} for name in names}, rare=[])
    return measure(replace(ScoreTable.join(tables), provenance=made), detector)


def test_the_worst_attacker_comes_first_everywhere(detector):
    metrics = measured(detector, COUNTS)
    found = metrics.own.attackers
    assert list(found) == ["transfer", "white-box", "other", "query"]
    assert [each.detection_rate.rate for each in found.values()] == [0.2, 0.75, 0.9, None]
    assert [each.gets_through.rate for each in found.values()] == pytest.approx([0.2, 0.2, 0.1, 0])
    assert found["white-box"].at_1_permille is None
    text, page = "\n".join(summary(metrics)), render("report.html", metrics=metrics, examples=[])
    assert text.index("transfer") < text.index("white-box")
    assert "catches 20% of transfer attacks" in page
    assert "not measured" not in text + page


def test_without_a_surrogate_transfer_is_called_unmeasured(detector):
    metrics = measured(detector, ["weak"])
    assert "were not measured" in "\n".join(summary(metrics))
    assert "were not measured" in render("report.html", metrics=metrics, examples=[])
