from dataclasses import replace

import material
import numpy as np
import pytest

import scoreguard
from scoreguard.errors import InputError
from scoreguard.evaluation.measuring import measure
from scoreguard.images import harmless
from scoreguard.scores.table import ScoreTable

IMAGES = material.digits()[0]


def test_they_are_fitted_as_clean_and_the_report_shows_the_cost(tmp_path):
    # None could be harder to let through than these.
    odd = scoreguard.attacks.DDN(steps=6)(material.network(), IMAGES[60:500]).images
    options = {"views": ["median"], "attacks": "ddn:steps=6", "audit": False, "out": tmp_path}
    guard = scoreguard.fit(material.network(), IMAGES[:120], harmless=odd[:200], **options)
    assert guard.check(odd[200:]).flagged.mean() <= 0.1
    assert guard.calibrate(IMAGES[600:700]).check(odd[200:]).flagged.mean() <= 0.1
    plain, own = guard.metrics["without_harmless"], guard.metrics["methods"]["views"]
    assert plain["false_alarms_after"]["own"]["rate"] > 0.5
    assert plain["detection_rate"]["rate"] > 0.5 > own["detection_rate"]["rate"]
    assert "What your harmless images cost" in (tmp_path / "report.html").read_text()
    table = ScoreTable.read(tmp_path / "scores.parquet")
    own = table[table.attack == "harmless:own"]
    fresh = scoreguard.evaluate(guard, IMAGES[600:620], harmless=odd[:200], attacks="fgsm")
    assert fresh["methods"]["views"]["false_alarms_after"]["own"]["count"] == sum(
        own.part == "test"
    )


def test_too_few_or_a_published_method_are_refused():
    with pytest.raises(InputError, match="at least 20 distinct harmless images, not 3"):
        scoreguard.fit(material.network(), IMAGES[:60], harmless=IMAGES[:3])
    with pytest.raises(InputError, match="paper takes no harmless"):
        scoreguard.fit(material.network(), IMAGES[:60], method="paper", harmless=IMAGES)


def test_a_changed_image_counts_only_while_it_is_classified_correctly(run, guard):
    table = ScoreTable.read(run / "scores.parquet")
    blurred = np.flatnonzero((table.part == "test") & (table.attack == "harmless:blur"))
    labels = table.label.copy()
    labels[blurred] = (table.predicted[blurred] + (np.arange(len(blurred)) >= 7)) % 10
    rows = measure(replace(table, label=labels), guard.detector).own.false_alarms_after
    assert set(harmless.KINDS) == set(rows)
    assert rows["blur"].count == 7


@pytest.mark.parametrize("shape", [(1, 8, 8), (3, 20, 50), (5, 9, 9)])
@pytest.mark.parametrize("kind", ["blur", "brightness", "off-topic"])
def test_changes_fit_any_frame(kind, shape):
    rng = np.random.default_rng(0)
    image = rng.random(shape, np.float32)
    for changed in (harmless.change(kind, image, rng) for _ in range(6)):
        assert (changed.shape, changed.dtype) == (shape, np.float32)
        assert 0.01 < np.abs(changed - image).mean() < changed.max() <= 1
