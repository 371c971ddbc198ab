"""Long runs survive, and never destroy or mix up results."""

import errno
import signal
import subprocess
import sys

import material
import numpy as np
import pytest

import scoreguard
from scoreguard.errors import OutputError
from scoreguard.generation import run_folder, shards
from scoreguard.scores.table import ScoreTable

OPTIONS = {"limit": 120, "attacks": "fgsm,pgd:40/255:steps=3", "views": 1, "audit": False}
# Signals itself just before its n-th file takes its final name.
DOOMED = f"""
import os, pathlib, signal, sys, scoreguard
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it otherwise.
model, data, out, number, how = sys.argv[1:]
moves, move = [], pathlib.Path.replace
def replace(path, target):
    moves.append(target)
    if number in (str(len(moves)), pathlib.Path(target).name):
        os.kill(os.getpid(), int(how))
    return move(path, target)
pathlib.Path.replace = replace
scoreguard.fit(model, data, out=out, **{OPTIONS})
"""


@pytest.fixture(scope="module")
def unbroken(files, tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")
    scoreguard.fit(files.model, files.fit, out=out, **OPTIONS)
    return out


def assert_same_run(first, second):
    tables = [ScoreTable.read(folder / "scores.parquet") for folder in (first, second)]
    np.testing.assert_equal(*map(vars, tables))
    verdicts = [
        scoreguard.load(f / "detector.safetensors").check(first / "scores.parquet")
        for f in (first, second)
    ]
    assert verdicts[0].records() == verdicts[1].records()
    assert sorted(path.name for path in first.iterdir()) == sorted(
        path.name for path in second.iterdir()
    )


def fill_disk_after(count, monkeypatch):
    write, written = ScoreTable.write, []

    def failing(table, path):
        if len(written) == count:
            raise OSError(errno.ENOSPC, "No space left on device")
        written.append(write(table, path))

    monkeypatch.setattr(ScoreTable, "write", failing)


@pytest.fixture
def unfinished(files, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        fill_disk_after(4, patch)
        with pytest.raises(OSError, match="No space"):
            scoreguard.fit(files.model, files.fit, out=tmp_path, **OPTIONS)
    return tmp_path


def test_a_run_killed_three_times_equals_an_unbroken_one(files, tmp_path, unbroken):
    for moment, how in [(5, signal.SIGKILL), (7, signal.SIGINT), ("report.html", signal.SIGKILL)]:
        words = [sys.executable, "-c", DOOMED, files.model, files.fit, tmp_path, moment, int(how)]
        assert subprocess.run(list(map(str, words)), capture_output=True).returncode == -how
        assert not (tmp_path / "detector.safetensors").exists()
    scoreguard.fit(files.model, files.fit, out=tmp_path, **OPTIONS)
    assert_same_run(tmp_path, unbroken)


def test_after_a_full_disk_only_missing_and_damaged_shards_are_made(
    files, unfinished, unbroken, monkeypatch
):
    damaged, *whole = unfinished.glob(".scoreguard-unfinished/*.parquet")
    damaged.write_bytes(damaged.read_bytes()[:100])
    made, score = [], shards.score_shard
    monkeypatch.setattr(
        shards, "score_shard", lambda *given: made.append(given[1].key) or score(*given)
    )
    scoreguard.fit(files.model, files.fit, out=unfinished, **OPTIONS)
    assert damaged.stem in made
    assert len(whole) == 3
    assert not {path.stem for path in whole} & set(made)
    assert_same_run(unfinished, unbroken)


def test_shards_of_another_run_are_never_reused(files, unfinished):
    same = {"model": files.model, "images": files.fit, "out": unfinished, **OPTIONS}
    for change, cause in [
        ({"model": material.network(seed=1)}, "model"),
        ({"images": files.new}, "data"),
        ({"attacks": "fgsm"}, "attacks"),
    ]:
        with pytest.raises(OutputError, match=f"unfinished run with another {cause}"):
            scoreguard.fit(**{**same, **change})
    scoreguard.fit(**{**same, "model": material.network(seed=1)}, overwrite=True)
    table = ScoreTable.read(unfinished / "scores.parquet")
    expected = material.logits_of(material.network(seed=1), material.digits()[0][:600])
    gaps = np.abs(table.logits[table.is_clean, :1] - expected).max(axis=2).min(axis=1)
    assert gaps.max() < 1e-3


def test_nothing_is_overwritten_unasked(files, unbroken, tmp_path):
    (tmp_path / "report.html").write_text("mine")
    for out in (unbroken, tmp_path):
        with pytest.raises(OutputError, match="already exists"):
            scoreguard.fit(files.model, files.fit, out=out, **OPTIONS)
    assert (tmp_path / "report.html").read_text() == "mine"


def test_two_processes_cannot_share_a_folder(tmp_path):
    with run_folder.open_run(tmp_path, [], overwrite=False):
        words = material.command("fit", "--scores", "any.csv", "--out", tmp_path)
        done = subprocess.run(words, capture_output=True, text=True)
    assert done.returncode == 2
    assert "another process is using" in done.stderr
