"""An input is never replaced, and --overwrite leaves nothing stale."""

import csv
import shutil

import material
import numpy as np
import pytest

import scoreguard
from scoreguard.errors import OutputError

IMAGES = material.digits()[0]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name[0] != "."}


@pytest.mark.parametrize(
    "words",
    [
        "fit --scores run/scores.parquet --out run",
        "fit --scores link.parquet --out run/../run",
        "calibrate run/detector.safetensors --scores run/scores.parquet --out run/scores.parquet",
        "calibrate run/detector.safetensors --scores link.parquet --out run/detector.safetensors",
        "export run/detector.safetensors --model MODEL --out run/detector.safetensors",
        "evaluate run/detector.safetensors --model MODEL --data DATA --out run",
    ],
)
def test_no_command_replaces_its_input(cli, run, files, tmp_path, monkeypatch, words):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(run, "run")
    (tmp_path / "link.parquet").symlink_to("run/scores.parquet")
    given = [{"MODEL": files.model, "DATA": files.new}.get(word, word) for word in words.split()]
    done = cli(*given, "--overwrite")
    assert (done.status, "choose another" in done.err) == (2, True)
    assert contents(tmp_path / "run") == contents(run)


def test_a_new_detector_drops_the_audit_of_the_old_one(run, tmp_path):
    shutil.copytree(run, tmp_path, dirs_exist_ok=True)
    for name in ("audit.json", "notes.txt"):
        (tmp_path / name).write_text("{}")
    scoreguard.fit_scores(run / "scores.parquet", method="margin", out=tmp_path, overwrite=True)
    assert set(contents(tmp_path)) == {*contents(run), "notes.txt"}


def test_save_replaces_a_detector_only_when_told(detector, guard, tmp_path):
    detector.save(tmp_path / "detector")
    with pytest.raises(OutputError, match="overwrite=True"):
        guard.save(tmp_path / "detector")
    assert scoreguard.load(tmp_path / "detector").passes == 1
    guard.save(tmp_path / "detector", overwrite=True)
    assert scoreguard.load(tmp_path / "detector").passes == guard.detector.passes


def attack(images, out, **options):
    return scoreguard.write_attacked(
        material.network(), images, out, "pgd:60/255", overwrite=True, **options
    )


def test_attacking_again_leaves_the_new_pictures_and_the_users_own(tmp_path):
    attack(IMAGES[:12], tmp_path)
    material.write_pngs(tmp_path, IMAGES[:1], ["123456-mine.png"])
    attack(IMAGES[20:24], tmp_path)
    with (tmp_path / "attacks.csv").open() as manifest:
        listed = {row["file"] for row in csv.DictReader(manifest) if row["file"]}
    assert len(listed) == 4
    assert set(contents(tmp_path)) == {*listed, "attacks.csv", "123456-mine.png"}


def test_a_failed_or_refused_attack_leaves_the_earlier_run(tmp_path, monkeypatch):
    attack(IMAGES[:5], tmp_path)
    before = contents(tmp_path)
    with pytest.raises(OutputError, match="is an input"):
        attack(tmp_path, tmp_path)
    monkeypatch.setattr("scoreguard.generation.attacked_files.encode", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        attack(np.flip(IMAGES[:5], 0), tmp_path)
    assert contents(tmp_path) == before
