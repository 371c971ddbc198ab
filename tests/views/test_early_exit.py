from dataclasses import replace

import material
import numpy as np
import pytest
import torch

import scoreguard
from scoreguard.deploy import GuardModule
from scoreguard.detection.detector import Detector
from scoreguard.detection.svm import Tuning
from scoreguard.errors import InputError
from scoreguard.evaluation import cost
from scoreguard.scores.table import ScoreTable


@pytest.fixture(scope="module")
def table(run):
    return ScoreTable.read(run / "scores.parquet")


@pytest.fixture(scope="module")
def screened(guard, table):
    tuning = Tuning(passes_on=0.25)
    detector = Detector.from_table(table, "views", 0.05, tuning, guard.detector.networks)
    return replace(guard, detector=detector)


def test_skipping_views_changes_no_verdict(screened, mixed):
    every_view = screened.detector.judge(*screened.observer.pixels(screened.runner, mixed))
    found = screened.check(mixed)
    np.testing.assert_allclose(found.score, every_view.score, atol=1e-2)
    for field in ("flagged", "label", "recovered_label", "reason"):
        np.testing.assert_array_equal(getattr(found, field), getattr(every_view, field))
    module = GuardModule(screened)(torch.tensor(mixed))
    np.testing.assert_allclose(module.score, found.score, atol=2e-2)
    assert found.flagged[40:].mean() > 0.8


def test_most_clean_images_take_two_passes(screened, monkeypatch):
    images, counts, logits = material.digits()[0][600:], [], screened.runner.logits
    monkeypatch.setattr(screened.runner, "logits", lambda x: counts.append(len(x)) or logits(x))
    flagged = screened.check(images).flagged
    later = (sum(counts) / len(images) - 2) / (len(screened.views) - 1)
    assert 0.12 < later < 0.4
    assert flagged.mean() < 0.1


def test_an_image_that_another_gate_flags_gets_all_views_for_its_label(screened, table):
    clean = table[table.is_clean]
    exits = ~screened.detector.needs_views(clean.logits, clean.gates)
    loud = {"texture": np.full(len(clean), 1e3)}
    assert exits.any()
    assert screened.detector.needs_views(clean.logits, loud).all()


def test_a_broken_later_view_in_a_table_is_not_called_clean(screened, table):
    clean = table[table.is_clean]
    logits = clean.logits.copy()
    logits[:, -1, 0] = np.nan
    assert screened.detector.judge(logits, clean.gates).flagged.all()


def test_the_exit_is_saved(screened, table, tmp_path):
    screened.save(tmp_path / "detector.safetensors")
    loaded = scoreguard.load(tmp_path / "detector.safetensors")
    assert loaded.screen.limit == screened.detector.screen.limit
    scores = (each.suspicion(table.logits, table.gates) for each in (loaded, screened.detector))
    np.testing.assert_array_equal(*scores)


@pytest.mark.parametrize(
    ("budget", "can_exit", "expected"),
    [
        (4.0, True, (4, 1)),
        (1.9, True, (4, 0.28)),
        (1.12, True, (2, 0.1)),
        (1.02, True, (1, 1)),
        (0.9, True, (0, 1)),
        (2.5, False, (2, 1)),
    ],
)
def test_a_budget_buys_views_before_it_buys_images(budget, can_exit, expected):
    assert cost.affordable(budget, [1, 1, 1, 1], can_exit) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("most", "views", "has_exit"), [(9, 2, False), (2.5, 2, True), (1, 0, False)]
)
def test_max_cost_keeps_what_fits(files, cli, tmp_path, monkeypatch, most, views, has_exit):
    # The model in two batch sizes, a check, its passes, the gates with one pass, and each view.
    monkeypatch.setattr(
        cost, "_seconds", lambda works, rounds: [1, 1, 3, 3, 1.1, 1, 1][: len(works)]
    )
    given = "--model", files.model, "--data", files.fit, "--limit", 150, "--out", tmp_path
    quick = "--views", "median,blur", "--attacks", "fgsm", "--no-texture", "--no-audit"
    done = cli("fit", *given, *quick, "--max-cost", most)
    guard = scoreguard.load(tmp_path / "detector.safetensors", files.model)
    assert (len(guard.views), guard.detector.screen is not None) == (views, has_exit)
    assert ("It costs 1.1 times, and with one view it would cost 2.1" in done.err) == (most == 1)
    assert len(guard.detector.check(tmp_path / "scores.parquet")) > 150


@pytest.mark.parametrize("most", [0.5, -1, float("nan")])
def test_an_impossible_cost_is_refused_at_once(most):
    with pytest.raises(InputError, match="max_cost"):
        scoreguard.fit(None, None, max_cost=most)


def test_calibrating_through_the_exit_sets_the_same_threshold(screened):
    images = material.digits()[0][600:]
    renewed = screened.calibrate(images).detector
    expected = renewed.suspicion(*screened.observer.pixels(screened.runner, images))
    np.testing.assert_allclose(renewed.calibration, np.sort(expected), atol=1e-3)
