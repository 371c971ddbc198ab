"""Detector files and score tables: a damaged one gives our own error or the right answer."""

import pickle
from contextlib import suppress

import material
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import save_file

import scoreguard
from scoreguard.detection import storage
from scoreguard.errors import DetectorFileError, InputError, OutputError, ScoreguardError
from scoreguard.scores import table as tables
from scoreguard.scores.table import ScoreTable

SCORES = np.concatenate(material.scores(20, seed=3))
damage = st.tuples(
    st.sampled_from(["flip", "cut", "insert", "drop"]),
    st.integers(0, 10**6),
    st.integers(0, 7),
    st.booleans(),
)


def damaged(content, kind, position, bit, in_header):
    at = position % (min(len(content), 1500) if in_header else len(content))
    changed = {
        "flip": bytes([content[at] ^ 1 << bit]) + content[at + 1 :],
        "cut": b"",
        "insert": bytes([1 << bit]) + content[at:],
        "drop": content[at + 1 :],
    }
    return content[:at] + changed[kind]


@pytest.fixture(scope="module")
def folder(tmp_path_factory, detector):
    folder = tmp_path_factory.mktemp("stored")
    detector.save(folder / "detector")
    ScoreTable.of(SCORES[:, None], np.arange(40), "test", "clean").write(folder / "table.parquet")
    return folder


@settings(max_examples=400)
@given(damage)
def test_a_damaged_detector_is_refused_or_gives_the_same_verdicts(folder, detector, how):
    whole, expected = (folder / "detector").read_bytes(), detector.check(SCORES).records()
    (folder / "copy").write_bytes(whole)
    assert scoreguard.load(folder / "copy").check(SCORES).records() == expected
    (folder / "copy").write_bytes(damaged(whole, *how))
    with suppress(DetectorFileError):
        assert scoreguard.load(folder / "copy").check(SCORES).records() == expected


@settings(max_examples=400)
@given(damage)
def test_a_damaged_score_table_is_refused_or_gives_the_same_verdicts(folder, detector, how):
    whole, copy = (folder / "table.parquet").read_bytes(), folder / "copy.parquet"
    expected = detector.check(SCORES.astype(np.float32)).records()
    copy.write_bytes(whole)
    assert detector.check(copy).records() == expected
    copy.write_bytes(damaged(whole, *how))
    with suppress(ScoreguardError):
        assert detector.check(copy).records() == expected


def test_one_changed_weight_is_noticed(folder, detector):
    whole, weight = (folder / "detector").read_bytes(), detector.rule.weights[:1].tobytes()
    (folder / "copy").write_bytes(whole.replace(weight, np.float64(0.123).tobytes(), 1))
    with pytest.raises(DetectorFileError, match="checksum"):
        scoreguard.load(folder / "copy")


def test_foreign_files_are_refused_and_never_run(tmp_path):
    class Trap:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    (tmp_path / "pickled").write_bytes(pickle.dumps(Trap()))
    save_file({"weight": np.zeros(3)}, tmp_path / "weights")
    for name, cause in [
        ("pickled", "not a detector"),
        ("weights", "not a scoreguard"),
        ("x", "no detector"),
    ]:
        with pytest.raises(DetectorFileError, match=cause):
            scoreguard.load(tmp_path / name)
    assert not (tmp_path / "ran").exists()


def test_newer_formats_ask_for_an_upgrade(tmp_path, detector, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(storage, "FORMAT_VERSION", 99)
        patch.setattr(tables, "FORMAT_VERSION", 99)
        detector.save(tmp_path / "detector")
        ScoreTable.of(SCORES[:, None], 0, "fit", "clean").write(tmp_path / "table.parquet")
    with pytest.raises(DetectorFileError, match="upgrade"):
        scoreguard.load(tmp_path / "detector")
    with pytest.raises(InputError, match="upgrade"):
        ScoreTable.read(tmp_path / "table.parquet")


def test_saving_leaves_other_files_alone(tmp_path, detector):
    (tmp_path / "thesis").write_text("mine")
    with pytest.raises(OutputError, match="already exists"):
        detector.save(tmp_path / "thesis")
    assert (tmp_path / "thesis").read_text() == "mine"
