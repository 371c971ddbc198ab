import csv
import io
import json

import material
import numpy as np
import pytest

import scoreguard
from scoreguard.terminal import PassedOver


def lines(text):
    return [json.loads(line) for line in text.splitlines()]


@pytest.fixture
def check(cli, run, files):
    return lambda *rest: cli("check", run / "detector.safetensors", *rest, "--model", files.model)


def test_the_demo_runs_and_views_gain_on_digits(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    done = cli("demo")
    methods = json.loads((tmp_path / "scoreguard-demo/metrics.json").read_text())["methods"]
    assert done.status == 0
    assert "Method views caught" in done.out
    assert methods["views"]["detection_rate"]["low"] > methods["paper"]["detection_rate"]["high"]


def test_check_gives_the_verdicts_of_python_and_an_exit_status(check, guard, mixed, tmp_path):
    done, expected = (
        check(material.write_pngs(tmp_path, mixed), "--format", "json"),
        guard.check(mixed),
    )
    records = lines(done.out)
    assert done.status == 1
    assert list(records[0]) == [
        "path",
        "label",
        "score",
        "p_value",
        "flagged",
        "error",
        "recovered_label",
        "reason",
    ]
    assert [record["flagged"] for record in records] == expected.flagged.tolist()
    assert [record["score"] for record in records] == pytest.approx(expected.score, abs=1e-4)
    assert check(records[expected.score.argmin()]["path"]).status == 0


def test_bad_files_get_error_verdicts_and_the_others_are_checked(check, mixed, tmp_path):
    material.write_pngs(tmp_path, mixed[:2])
    (tmp_path / "cut.png").write_bytes((tmp_path / "0000.png").read_bytes()[:70])
    (tmp_path / "empty.jpg").touch()
    done = check(tmp_path, tmp_path / "missing.png", "--format", "json")
    assert done.status == 2
    assert [bool(record["error"]) for record in lines(done.out)] == [False, False, True, True, True]
    assert all(record["flagged"] for record in lines(done.out)[2:])


def test_file_names_stay_text(check, mixed, tmp_path, monkeypatch):
    material.write_pngs(tmp_path, mixed[:2], ["=SUM(A1).png", "red\x1b[31m\n.png"])
    monkeypatch.chdir(tmp_path)
    rows = list(csv.DictReader(io.StringIO(check(".", "--format", "csv").out)))
    assert [row["path"] for row in rows] == ["'=SUM(A1).png", r"red\x1b[31m\n.png"]
    assert "\x1b" not in check(".").out


def test_verdicts_stream_before_every_path_is_listed(guard, mixed, tmp_path):
    paths = iter([material.write_pngs(tmp_path, mixed[:1]) / "0000.png"] * 50_000)
    names, verdicts = next(guard.judging(guard.batches_under(paths, PassedOver())))
    assert len(names) == len(verdicts) <= 4 * guard.runner.batch_size
    assert len(list(paths)) >= 50_000 - len(names) - 1


def test_attack_writes_pngs_that_fool_the_model(cli, check, files, tmp_path):
    given = [
        "attack",
        "--model",
        files.model,
        "--data",
        files.new,
        "--limit",
        20,
        "--out",
        tmp_path,
    ]
    assert cli(*given, "--attack", "pgd", "--epsilon", "30/255").status == 0
    with (tmp_path / "attacks.csv").open() as manifest:
        rows = [row for row in csv.DictReader(manifest) if row["file"]]
    labels = [record["label"] for record in lines(check(tmp_path, "--format", "json").out)]
    assert len(labels) > 5
    assert all(label != int(row["label"]) for label, row in zip(labels, rows, strict=True))
    assert "already exists" in cli(*given).err


def test_fit_evaluate_calibrate_and_audit(cli, files, tmp_path):
    model, detector = ["--model", files.model], tmp_path / "run/detector.safetensors"
    fit = ["--data", files.fit, "--limit", 100, "--method", "margin", "--attacks", "ddn:steps=8"]
    assert cli("fit", *model, *fit, "--no-audit", "--out", tmp_path / "run").status == 0
    new = [detector, *model, "--data", files.new, "--limit", 30]
    assert "caught 100%" in cli("evaluate", *new, "--attacks", "cw", "--out", tmp_path / "cw").out
    assert cli("calibrate", *new, "--fpr", 0.1, "--out", tmp_path / "renewed").status == 0
    renewed = scoreguard.load(tmp_path / "renewed")
    assert (renewed.fpr, len(renewed.calibration)) == (0.1, 30)
    np.savez(tmp_path / "few.npz", images=material.digits()[0][700:730])
    audit = [
        "--data",
        tmp_path / "few.npz",
        "--limit",
        5,
        "--epsilons",
        "80/255",
        "--out",
        tmp_path,
    ]
    assert cli("audit", detector, *model, *audit).status == 0
    assert json.loads((tmp_path / "audit.json").read_text())["budgets"][0]["evasion_rate"] == 1


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("fit --out run", "missing option --data"),
        ("fit --model none.py:f --data d --out run", "none.py does not exist"),
        ("fit --model material:network --data nowhere --out run", "nowhere does not exist"),
        ("fit --model material:network --data d --attacks magic --out run", "unknown attack"),
        ("fit --scores s.csv --method magic --out run", "method must be one of"),
        ("check none --scores none.csv", "no detector file"),
        ("reproduce --models alexnet", "unknown network"),
        ("magic", "No such command"),
    ],
)
def test_an_error_is_one_line_with_status_2(cli, tmp_path, monkeypatch, words, cause):
    monkeypatch.chdir(tmp_path)
    done = cli(*words.split())
    assert (done.status, done.out, done.err.count("\n")) == (2, "", 1)
    assert cause in done.err


def test_help_imports_nothing_heavy():
    code = "import sys; from scoreguard.cli.main import main; main(['--help']); print(*sys.modules)"
    assert not {"numpy", "torch"} & set(material.python(code).splitlines()[-1].split())
