"""Operating points, floors, and comparing two runs."""

import copy
import json

import material
import numpy as np
import pytest

import scoreguard
from scoreguard.detection.svm import Tuning
from scoreguard.errors import InputError
from scoreguard.evaluation.floors import Floors
from scoreguard.evaluation.measuring import measure
from scoreguard.evaluation.metrics import Metrics
from scoreguard.records import from_json, to_json
from scoreguard.scores.table import ScoreTable


@pytest.fixture
def metrics(run):
    return json.loads((run / "metrics.json").read_text())


def simulated(seed, tie=0.0):
    """A fit with the margin, on 600 images. A larger `tie` makes the attacks harder to tell."""
    clean, attacked = material.scores(600, seed)
    attacked[np.arange(600), attacked.argmax(axis=1)] += tie
    parts = np.tile(np.repeat(["fit", "calibration", "test"], 200), 2)
    names, logits = np.repeat(["clean", "a|b"], 600), np.r_[clean, attacked][:, None]
    table = ScoreTable.of(logits, np.arange(1200) % 600, parts, names)
    return to_json(measure(table, scoreguard.Detector.from_table(table, "margin", 0.05, Tuning())))


def test_operating_points_say_what_a_lower_rate_needs(metrics):
    points, own = metrics["operating_points"], metrics["methods"]["views"]
    count = metrics["images"]["calibration"]
    assert [(p["fpr"], p["more_images"]) for p in points] == [
        (0.05, 0),
        (0.01, 0),
        (0.001, 999 - count),
    ]
    for point, key in zip(points, ("detection_rate", "at_1_percent"), strict=False):
        for who, rate in point["attackers"].items():
            assert rate["rate"] == pytest.approx(own["attackers"][who][key]["rate"])


def test_calibrate_says_what_the_new_threshold_catches(run, files, cli, tmp_path):
    new, words = tmp_path / "new.safetensors", ("--model", files.model, "--data", files.new)
    done = cli("calibrate", run / "detector.safetensors", *words, "--fpr", 0.004, "--out", new)
    table = ScoreTable.read(run / "scores.parquet")
    for detector in (scoreguard.load(new), scoreguard.load(new).on_scores_alone()):
        rows = table[(table.part == "test") & table.success & (table.attack == "fgsm-weak")]
        expected = detector.check_table(rows).flagged
        rate = scoreguard.outlook(detector)["attacks"]["fgsm-weak"]
        assert (rate["rate"], rate["count"]) == (pytest.approx(expected.mean()), len(expected))
    assert "At 0.4% false alarms, expect to catch" in done.out


@pytest.mark.parametrize(
    ("floors", "status"),
    [
        (["--attacks", "ddn:steps=6", "--min-detection", 0.3, "--max-false-alarms", 0.9], 0),
        (["--attacks", "ddn:steps=6", "--max-false-alarms", 0, "--fpr", 0.6], 1),
        (["--min-detection", 85], 2),
    ],
)
def test_a_missed_floor_fails(run, files, cli, tmp_path, floors, status):
    words = "--model", files.model, "--data", files.new, "--limit", 12, "--out", tmp_path
    done = cli("evaluate", run / "detector.safetensors", *words, *floors)
    assert done.status == status
    assert ("FLOOR MISSED" in done.out) == (status == 1)


def test_the_floor_is_on_the_worst_attacker(metrics):
    own = from_json(metrics, Metrics).own
    least = min(each.detection_rate.rate for each in own.attackers.values()) / 2
    worst = next(iter(metrics["methods"]["views"]["attackers"].values()))
    worst["detection_rate"]["rate"] = least
    own = from_json(metrics, Metrics).own
    alarms = own.false_alarm_rate.rate
    for step, is_met in ((0, True), (1e-3, False)):
        assert [f.is_met for f in Floors(least + step, alarms - step).judged(own)] == [is_met] * 2


def test_chance_passes_and_a_real_loss_fails():
    runs = [simulated(seed) for seed in range(40)]
    pairs = [(runs[i], runs[i - step]) for i in range(40) for step in (1, 2, 3)]
    assert np.mean([scoreguard.compare(*pair)["is_worse"] for pair in pairs]) <= 0.05
    worse = simulated(40, tie=3)
    assert np.mean([scoreguard.compare(run, worse)["is_worse"] for run in runs]) > 0.9
    assert not any(scoreguard.compare(worse, run)["is_worse"] for run in runs)


def test_every_format_gives_the_status_and_keeps_names_as_text(cli, tmp_path):
    for name, run in {"good": simulated(0), "bad": simulated(1, tie=4)}.items():
        (tmp_path / name).write_text(json.dumps(run), "utf-16" if name == "bad" else "utf-8-sig")
    done = {
        format: cli("compare", tmp_path / "good", tmp_path / "bad", "--format", format)
        for format in ("table", "json", "markdown")
    }
    assert {each.status for each in done.values()} == {1}
    assert json.loads(done["json"].out)["is_worse"]
    assert {line.count("|") for line in done["markdown"].out.splitlines()[2:]} == {6}
    assert cli("compare", tmp_path / "bad", tmp_path / "good").status == 0
    assert "there is no" in cli("compare", tmp_path, tmp_path / "good").err


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda run: run.update(fpr=0.01), "false-alarm rates"),
        (lambda run: run.update(protected=["one"]), "protected classes"),
        (lambda run: run.update(classes=3), "numbers of classes"),
        (lambda run: run["attacks"].pop("patch"), r"attacks \(\['patch'\] and \[\]"),
        (lambda run: run["attacks"]["ddn"]["settings"].update(steps=1), "ddn differs in steps"),
        (lambda run: run.update(format_version=99), "newer"),
        (lambda run: run.pop("methods"), "does not hold the metrics"),
        (lambda run: run.update(method="other"), "damaged"),
    ],
)
def test_unlike_runs_are_refused(metrics, change, cause):
    metrics["attacks"]["ddn"]["is_fixed"] = True
    change(other := copy.deepcopy(metrics))
    with pytest.raises(InputError, match=cause):
        scoreguard.compare(metrics, other)
