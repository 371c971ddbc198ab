"""No table switches detection off, and a table's marks are read as they are meant."""

import material
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import csv
from scipy.special import softmax

import scoreguard
from scoreguard import Detector, deploy
from scoreguard.errors import InputError
from scoreguard.scores.table import ScoreTable

CLEAN, ATTACKED = material.scores(300, seed=5)
SHARES = softmax(ATTACKED, axis=1)
NAMES = [f"score_{i}" for i in range(10)]


def top(scores, count, filler=0):
    return np.where(scores >= np.sort(scores)[:, -count, None], scores, filler)


def write(path, scores, /, **columns):
    table = pa.table({**columns, **dict(zip(NAMES, scores.T, strict=True))})
    if path.suffix == ".parquet":
        pq.write_table(table, path)
    else:
        csv.write_csv(table, path)
    return path


OTHER_KINDS = {
    "percentages": 100 * SHARES,
    "whole percentages": (100 * SHARES).round(),
    "top three": top(SHARES, 3),
    "top one in percent": top(100 * SHARES, 1),
    "all but the last": top(SHARES, 9),
    "a row of zeros": np.r_[SHARES, np.zeros((1, 10))],
    "top logits": top(ATTACKED, 3),
    "top logits with a filler": top(ATTACKED, 3, -100),
    "one row": 100 * SHARES[:1],
}


@pytest.mark.parametrize("kind", OTHER_KINDS)
def test_a_table_of_another_kind_is_refused(detector, kind):
    for job in (detector.check, detector.calibrate):
        with pytest.raises(InputError, match="fitted on logits"):
            job(OTHER_KINDS[kind])


def test_a_few_rows_of_another_kind_get_error_verdicts(detector):
    verdicts = detector.check(np.r_[CLEAN, 100 * SHARES[:2], np.zeros((1, 10))])
    assert [bool(error) for error in verdicts.error] == [False] * 300 + [True] * 3
    assert "percentages" in verdicts.error[300]


def test_two_logits_that_add_up_to_one_by_chance_are_judged():
    detector = Detector.fit(*material.scores(200, classes=2))
    assert not any(detector.check(np.random.default_rng(0).normal(0, 2, (50_000, 2))).error)


@pytest.mark.parametrize("kind", [lambda p: 100 * p, lambda p: top(p, 3)], ids=["percent", "top"])
def test_a_detector_takes_the_kind_that_it_was_fitted_on(kind):
    detector = Detector.fit(*(kind(softmax(part, axis=1)) for part in material.scores(400)))
    verdicts = detector.check(kind(SHARES))
    assert not any(verdicts.error)
    assert verdicts.flagged.mean() > 0.6
    with pytest.raises(InputError, match="look like logits"):
        detector.check(ATTACKED)


@pytest.mark.parametrize(
    "marks",
    [
        {"adversarial": [0, 1]},
        {"is_adv": [False, True]},
        {"attack": ["Natural", "pgd"]},
        {"type": ["benign", "adversarial"]},
        {"attack": ["original", "cw"], "part": ["a", "b"], "linf": [0, 0.03]},
    ],
    ids=lambda marks: next(iter(marks)),
)
@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_calibrating_uses_the_clean_rows_alone(detector, tmp_path, capsys, marks, suffix):
    scores = np.r_[CLEAN, ATTACKED]
    scores[:7, 2] = np.nan
    path = write(
        tmp_path / f"t.{suffix}", scores, **{k: np.repeat(v, 300) for k, v in marks.items()}
    )
    np.testing.assert_allclose(
        detector.calibrate(path).calibration, np.sort(detector.check(CLEAN[7:]).score)
    )
    assert capsys.readouterr().err.splitlines() == [
        "Left out 7 rows that cannot be judged.",
        "Left out 300 rows that are not marked as clean.",
    ]


def test_calibrating_on_a_runs_table_leaves_out_attacks_and_fitting_rows(guard, run):
    table = ScoreTable.read(run / "scores.parquet")
    renewed = guard.detector.calibrate(run / "scores.parquet")
    assert len(renewed.calibration) == (table.is_clean & (table.part != "fit")).sum()


def test_unknown_marks_are_refused_with_the_values_seen(tmp_path):
    path = write(
        tmp_path / "t.csv", np.r_[CLEAN, ATTACKED], attack=np.repeat(["sauber", "pgd"], 300)
    )
    with pytest.raises(InputError, match="'pgd', 'sauber'"):
        scoreguard.fit_scores(path)


@pytest.mark.parametrize("empty", [",,,,,,,,,,", ",,", '"",,,,,,,,,, '])
def test_an_empty_row_keeps_its_place(detector, tmp_path, empty):
    rows = [",".join(["x", *map(str, row)]) for row in CLEAN[:5]]
    lines = [
        "Export",
        "",
        ",".join(["note", *NAMES]),
        empty,
        rows[0],
        "",
        rows[1],
        empty,
        empty,
        *rows[2:],
        empty,
    ]
    (tmp_path / "t.csv").write_text("\n".join(lines))
    verdicts, labels = detector.check(tmp_path / "t.csv"), CLEAN[:5].argmax(axis=1).tolist()
    assert verdicts.label.tolist() == [*labels[:2], -1, -1, *labels[2:]]
    assert verdicts.flagged[2:4].all()


def test_an_empty_line_in_a_single_column_keeps_its_place(tmp_path):
    rng = np.random.default_rng(0)
    detector = Detector.fit(rng.normal(6, 1, 100) * rng.choice([-1, 1], 100), rng.normal(size=100))
    (tmp_path / "t.csv").write_text("score\n5.5\n\n-6.5\n7.5\n\n")
    assert detector.check(tmp_path / "t.csv").label.tolist() == [1, -1, 0, 1]


def test_empty_rows_do_not_stop_a_fit(tmp_path):
    path = write(tmp_path / "t.csv", np.r_[CLEAN, ATTACKED], adversarial=np.repeat([0, 1], 300))
    lines = path.read_text().splitlines()
    path.write_text("\n".join([*lines[:301], "," * 10, *lines[301:]]))
    assert sum(scoreguard.fit_scores(path, method="margin")[1]["images"].values()) == 300


ORIGINS = {
    "fewer": np.arange(170),
    "one and a half runs": np.arange(450) % 300,
    "two each": np.arange(600) // 2,
    "any, by source": np.random.default_rng(0).integers(300, size=410),
    "any, by name": np.random.default_rng(1).integers(300, size=410),
    "any, in place": np.sort(np.random.default_rng(2).integers(300, size=410)),
}


@pytest.mark.parametrize("layout", ORIGINS)
def test_an_image_and_its_attacks_stay_on_one_side(tmp_path, layout):
    origins = ORIGINS[layout]
    attacked = CLEAN[origins] + np.random.default_rng(0).normal(0, 0.3, (len(origins), 10))
    images, scores = np.r_[np.arange(300), origins], np.r_[CLEAN, attacked]
    columns = {
        "any, by source": {"source": images},
        "any, by name": {"path": [f"{row // 300}/{i}.png" for row, i in enumerate(images)]},
    }.get(layout, {})
    if layout == "any, in place":
        order = np.argsort(images, kind="stable")
        images = images[order]
        paths = [write(tmp_path / "t.csv", scores[order], adversarial=order >= 300)]
    else:
        paths = [
            write(tmp_path / name, scores[rows], **{k: v[rows] for k, v in columns.items()})
            for name, rows in (("clean.csv", slice(300)), ("attacked.csv", slice(300, None)))
        ]
    scoreguard.fit_scores(*paths, method="margin", out=tmp_path / "run")
    parts = ScoreTable.read(tmp_path / "run/scores.parquet").part
    assert len(set(zip(images, parts, strict=True))) == 300


@given(st.integers(1, 90), st.sampled_from([-1e-12, 0, 1e-12]))
def test_every_interface_flags_exactly_where_the_p_value_is_at_most_the_rate(detector, rank, nudge):
    fpr = (rank + 1) / (len(detector.calibration) + 1) + nudge
    chosen, scores = detector.with_fpr(fpr), material.scores(2000, seed=6)[0].astype("float32")
    verdicts = chosen.check(scores)
    np.testing.assert_array_equal(verdicts.flagged, verdicts.p_value <= chosen.fpr)
    np.testing.assert_array_equal(verdicts.flagged, verdicts.score > chosen.threshold)
    module = deploy.DetectorModule(chosen)(torch.tensor(scores))
    np.testing.assert_array_equal(module.flagged, verdicts.flagged)
