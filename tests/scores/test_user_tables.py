"""Score tables as people and spreadsheets save them."""

from contextlib import suppress

import material
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import scoreguard
from scoreguard.errors import InputError
from scoreguard.scores import delimited, table
from scoreguard.scores.user_tables import read_scores

SCORES = material.scores(12, classes=3)[0].round(4)
HEADER = ["score_0", "score_1", "score_2"]


def text(header=HEADER, delimiter=",", decimal=".", before=(), end="\n", extra=None, quote=""):
    rows = [[f"{value:.4f}".replace(".", decimal) for value in row] for row in SCORES]
    rows = [header, *rows] if header else rows
    if extra is not None:
        rows = [[extra if header and not i else str(i), *row] for i, row in enumerate(rows)]
    lines = [delimiter.join(quote + cell + quote for cell in row) for row in rows]
    return end.join([*before, *lines]) + end


def read(folder, content, name="scores.csv", **options):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_scores(folder / name, **options)


@settings(max_examples=300)
@given(
    header=st.sampled_from(
        [HEADER, ["Score 0", " SCORE_1", "score-2 "], ["cat", "dog", "owl"], ["0", "1", "2"]]
    ),
    marks=st.sampled_from(
        [(",", ".", ""), (";", ",", ""), (";", ".", ""), ("\t", ",", ""), (",", ",", '"')]
    ),
    before=st.sampled_from([(), ("Model scores",), ("Export 2024", ""), ("", "")]),
    end=st.sampled_from(["\n", "\r\n", "\r", "\n\n"]),
    extra=st.sampled_from([None, "", "index", "Unnamed: 0", "Label", "id", "true label"]),
    bom=st.booleans(),
)
def test_every_dialect_gives_the_same_scores(
    tmp_path_factory, header, marks, before, end, extra, bom
):
    content = "\ufeff" * bom + text(header, marks[0], marks[1], before, end, extra, marks[2])
    np.testing.assert_array_equal(
        read(tmp_path_factory.getbasetemp(), content).outputs[:, 0], SCORES
    )


@settings(max_examples=300)
@given(st.integers(0, 400), st.binary(max_size=3), st.integers(0, 5))
def test_a_damaged_csv_is_refused_or_right_in_its_other_rows(tmp_path_factory, at, junk, dropped):
    content = text().encode()
    at = 24 + at % (len(content) - 24)
    with suppress(InputError):
        given = read(tmp_path_factory.getbasetemp(), content[:at] + junk + content[at + dropped :])
        assert given.outputs.shape[1:] == (1, 3)
        assert (
            sum(row in given.outputs[:, 0].tolist() for row in SCORES.tolist()) >= len(SCORES) - 2
        )


def test_files_without_a_header_and_binary_files(tmp_path):
    np.save(tmp_path / "scores.npy", SCORES)
    np.savetxt(tmp_path / "scores.txt", SCORES)
    shuffled = {"label": np.arange(12), **dict(reversed(list(zip(HEADER, SCORES.T, strict=True))))}
    pq.write_table(pa.table(shuffled), tmp_path / "columns.parquet")
    pq.write_table(pa.table({"logits": SCORES.tolist()}), tmp_path / "lists.parquet")
    (tmp_path / "bare.csv").write_text(text(header=None))
    for path in tmp_path.iterdir():
        np.testing.assert_array_equal(read_scores(path).outputs[:, 0], SCORES, err_msg=path.name)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (text(header=None, extra=""), "may be an index or a label"),
        (text(["a", "b", "c"], extra="fold"), "may be an index or a label"),
        (text().encode("utf-16"), "not UTF-8"),
        (text() + "1,2\n", "not a regular table"),
        (text() + "high,1.5,2.5\n", "'high' in column 'score_0'"),
        (text(extra="path") + "Total,0.5,1.5,2.5\n", "row named 'Total'"),
        (text(delimiter=";") + "1,5;2.5;3.5\n", "mixes decimal points"),
        (text(["score_0", "score_1", "score_3"]), "some are missing"),
        (text(["score_0", "Score 0", "score_1"]), "two columns named"),
        ("", "no rows"),
    ],
)
def test_an_ambiguous_table_is_refused_with_the_cause(tmp_path, content, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, content)


@pytest.mark.parametrize("cell", ["", "NaN", "#N/A", "inf"])
def test_a_missing_score_is_an_error_in_its_row_alone(tmp_path, cell):
    (tmp_path / "scores.csv").write_text(text() + f"9.5,{cell},0.5\n")
    verdicts = scoreguard.Detector.fit(*material.scores(99, classes=3)).check(
        tmp_path / "scores.csv"
    )
    assert [bool(error) for error in verdicts.error] == [False] * 12 + [True]
    assert verdicts.flagged[-1]


def test_a_labelled_table_fits_and_its_class_columns_are_matched_by_name(tmp_path):
    clean, attacked = material.scores(200, classes=3)
    rows = [
        f"{i % 200},{int(i >= 200)},{a},{b},{c}" for i, (a, b, c) in enumerate([*clean, *attacked])
    ]
    (tmp_path / "fit.csv").write_text("\n".join(["source,Adversarial,cat,dog,owl", *rows]))
    detector, metrics = scoreguard.fit_scores(tmp_path / "fit.csv", method="paper")
    assert metrics["methods"]["paper"]["detection_rate"]["rate"] > 0.6
    (tmp_path / "new.csv").write_text(text(["Owl", "cat", "dog"]))
    np.testing.assert_array_equal(
        detector.check(tmp_path / "new.csv").score, detector.check(SCORES[:, [1, 2, 0]]).score
    )


def test_tables_over_the_limits_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "MAX_BYTES", 100)
    monkeypatch.setattr(table, "MAX_SCORES", 30)
    (tmp_path / "scores.csv").write_text(text())
    np.save(tmp_path / "scores.npy", SCORES)
    pq.write_table(pa.table({"logits": SCORES.tolist()}), tmp_path / "scores.parquet")
    for path in tmp_path.iterdir():
        with pytest.raises(InputError, match="limit"):
            read_scores(path)
