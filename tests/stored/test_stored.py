"""Files that released versions wrote open whole."""

import json
from pathlib import Path

import material
import numpy as np
import pytest

import scoreguard
from scoreguard.evaluation.metrics import Audit, Metrics
from scoreguard.paper.results import Tables
from scoreguard.records import from_json, to_json

STORED = Path(__file__).with_name("1")


def test_a_detector_and_a_score_table_give_their_verdicts():
    expected = json.loads((STORED / "expected.json").read_text())
    guard = scoreguard.load(STORED / "detector.safetensors", f"{STORED}/model.py:build")
    assert guard.views == expected["views"]
    checked = (
        guard.detector.check(STORED / "scores.parquet"),
        guard.check(material.digits()[0][:20]),
    )
    for verdicts, key in zip(checked, ("table", "images"), strict=True):
        np.testing.assert_allclose(verdicts.score[:20], expected[key], atol=2e-3)
    assert np.flatnonzero(checked[0].flagged).tolist() == expected["flagged"]


def test_a_score_table_fits_a_new_detector():
    detector, _ = scoreguard.fit_scores(STORED / "scores.parquet")
    assert detector.passes == 10


def is_within(old, new):
    if isinstance(old, dict):
        return all(key in new and is_within(value, new[key]) for key, value in old.items())
    if isinstance(old, list):
        return len(old) == len(new) and all(map(is_within, old, new, strict=True))
    return old == new


@pytest.mark.parametrize(
    ("name", "kind"), [("metrics", Metrics), ("audit", Audit), ("tables", Tables)]
)
def test_json_keeps_every_value(name, kind):
    stored = json.loads((STORED / f"{name}.json").read_text())
    assert is_within(stored, to_json(from_json(stored, kind)))


def test_old_files_can_be_compared_and_say_what_they_lack():
    assert not scoreguard.compare(STORED, STORED)["is_worse"]
    assert scoreguard.outlook(scoreguard.load(STORED / "detector.safetensors"))["attacks"] == {}
