"""CSV as people and spreadsheets save it, read into columns of text and numbers."""

import csv
import re
from collections import Counter
from functools import reduce
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from scoreguard.errors import InputError, describe

MAX_BYTES = 2 * 2**30
_HEAD_LINES = 200
NUMBER = r"(?i)^[-+−]?((\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?|nan|inf|infinity)$"  # noqa: RUF001
_SUMMARIES = ("total", "totals", "grand total", "sum", "average", "mean")
_MISSING = ["", "na", "n/a", "#n/a", "#num!", "#div/0!", "#value!", "null", "none"]


def read_delimited(path: Path) -> tuple[list[str] | None, list[pa.ChunkedArray]]:
    """The header, if there is one, and the trimmed text columns below it.

    Empty rows before and after the data are dropped. Between data rows they stay, since each may
    stand for an image that got no scores.
    """
    if path.stat().st_size > MAX_BYTES:
        raise InputError(
            f"{path} is over the CSV limit of {MAX_BYTES >> 30} GiB; use parquet, or split it"
        )
    skipped_rows: list[tuple[int, bool]] = []

    def irregular(row: Any) -> str:
        skipped_rows.append((row.number, delimiter in row.text.strip(" ")))
        return "error" if row.text.strip(f" \t\x1a{delimiter}") else "skip"

    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            delimiter, skipped, header, width = _layout(list(islice(file, _HEAD_LINES)), path)
        names = list(map(str, range(width)))
        table = arrow_csv.read_csv(
            path,
            # No threads, so that none can still hold the Python row handler when Python exits.
            arrow_csv.ReadOptions(
                use_threads=False, skip_rows=skipped, column_names=names, block_size=1 << 24
            ),
            arrow_csv.ParseOptions(
                delimiter=delimiter,
                newlines_in_values=True,
                # With one column, an empty line is an empty cell.
                ignore_empty_lines=width > 1,
                invalid_row_handler=irregular,
            ),
            arrow_csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
    except UnicodeDecodeError as error:
        raise InputError(
            f"{path} is not UTF-8 text; save it as CSV UTF-8, parquet or .npy"
        ) from error
    except (pa.ArrowException, csv.Error) as error:
        raise InputError(f"{path} is not a regular table ({describe(error)})") from error
    columns = [pc.utf8_trim_whitespace(column) for column in table.columns]
    # Empty rows with too few or too many cells come back in their places.
    places = [n - skipped - 1 - i for i, (n, has_cells) in enumerate(skipped_rows) if has_cells]
    columns = _without_spacing(columns, places)
    if len(columns[0]) and (first := columns[0][-1].as_py()).lower().rstrip(":") in _SUMMARIES:
        raise InputError(f"{path} ends in a row named {first!r}, which is no image; remove it")
    return header, columns


def _without_spacing(columns: list[pa.ChunkedArray], empty_at: list[int]) -> list[pa.ChunkedArray]:
    filled = reduce(pc.or_, (pc.not_equal(column, "") for column in columns)).to_numpy()
    if filled.all() and not empty_at:
        return columns
    rows = np.insert(np.where(filled, np.arange(len(filled)), -1), empty_at, -1)
    data = np.flatnonzero(rows >= 0)
    # An empty row after every row is double spacing.
    is_spacing = len(data) < 2 or (len(data) > 2 and (np.diff(data) == 2).all())
    rows = rows[data] if is_spacing else rows[data[0] : data[-1] + 1]
    return [column.take(pa.array(rows, mask=rows < 0)).fill_null("") for column in columns]


def as_numbers(columns: dict[str, pa.ChunkedArray], path: Path) -> list[pa.ChunkedArray]:
    """Parse score columns with one decimal mark for all of them. Missing values become null."""
    marked = {
        mark: next((name for name, cells in columns.items() if _contains(cells, mark)), None)
        for mark in ".,"
    }
    if None not in marked.values():
        raise InputError(
            f"{path} mixes decimal points (column {marked['.']!r}) and commas (column "
            f"{marked[',']!r}); write numbers one way, without thousands separators"
        )
    return [_parsed(name, cells, path) for name, cells in columns.items()]


def _contains(cells: pa.ChunkedArray, mark: str) -> bool:
    return pa.types.is_string(cells.type) and bool(pc.any(pc.match_substring(cells, mark)).as_py())


def _parsed(name: str, cells: pa.ChunkedArray, path: Path) -> pa.ChunkedArray:
    try:
        return cells.cast(pa.float64(), safe=False)
    except pa.ArrowException:
        if not pa.types.is_string(cells.type):
            raise InputError(f"{path}: column {name!r} holds {cells.type}, not scores") from None
    missing = pc.is_in(pc.utf8_lower(cells), pa.array(_MISSING))
    wrong = pc.invert(pc.or_(missing, pc.match_substring_regex(cells, NUMBER)))
    if (row := pc.index(wrong, True).as_py()) >= 0:
        raise InputError(
            f"{path}: {cells[row].as_py()!r} in column {name!r}, data row {row + 1}, "
            "is not a number"
        )
    cells = pc.replace_substring(pc.replace_substring(cells, ",", "."), "\N{MINUS SIGN}", "-")
    return pc.if_else(missing, None, cells).cast(pa.float64())


def _layout(lines: list[str], path: Path) -> tuple[str, int, list[str] | None, int]:
    """The delimiter, how many lines precede the data, the header and the number of columns."""
    # Commas come late, since they may be decimal marks.
    for delimiter in "\t;|, ":
        reader = csv.reader(lines, delimiter=delimiter)
        rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
        rows = [(end, row) for end, row in rows if any(row)]
        numeric = [row for _, row in rows if any(re.match(NUMBER, cell) for cell in row)]
        if 2 * sum(len(row) > 1 for row in numeric) > len(numeric) and (
            delimiter != " " or _all_numbers(numeric[-1])
        ):
            break
    else:
        delimiter, rows = (
            "\t",
            [(end, [line.strip()]) for end, line in enumerate(lines, 1) if line.strip()],
        )
        numeric = [row for _, row in rows if re.match(NUMBER, row[0])]
    if not numeric:
        raise InputError(f"{path} has no rows of numbers in its first {_HEAD_LINES} lines")
    width = Counter(map(len, reversed(numeric))).most_common(1)[0][0]
    used = max(sum(map(bool, row)) for row in numeric if len(row) == width)
    skipped, header = 0, None
    for end, row in rows:
        numbers = [cell for cell in row if re.match(NUMBER, cell)]
        # pandas names unnamed columns 0, 1, 2 and so on.
        is_numbering = numbers == list(map(str, range(len(numbers)))) and (
            len(numbers) > 1 or not header
        )
        if (
            len(row) == width
            and numbers
            and not (is_numbering and not header)
            and (header or 2 * sum(map(bool, row)) > used)
        ):
            break
        if (
            2 * sum(map(bool, row)) > used
            and (not numbers or is_numbering)
            and not _is_missing(row)
        ):
            skipped, header = end, row
        elif header is None:
            skipped = end
    if header is not None and len(header) == width - 1:
        header = ["", *header]  # R leaves the row names' column out of the header.
    if header is not None and any(header[width:]):
        raise InputError(f"{path}: the header has {len(header)} columns, and the rows have {width}")
    return delimiter, skipped, header and (header + [""] * width)[:width], width


def _all_numbers(row: list[str]) -> bool:
    return all(re.match(NUMBER, cell) for cell in row if cell)


def _is_missing(row: list[str]) -> bool:
    return 2 * sum(cell.lower() in _MISSING[1:] for cell in row) >= len(row)
