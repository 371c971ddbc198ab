"""A folder of attacked PNG files, with its manifest."""

import csv
import io
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
from msgspec import Struct, structs

from scoreguard.attacks import Attack
from scoreguard.attacks.driver import run
from scoreguard.files import refuse_existing, refuse_inputs, write_bytes
from scoreguard.generation.run_folder import UNFINISHED, RunFolder
from scoreguard.generation.survey import Survey
from scoreguard.images.arrays import from_sequence
from scoreguard.images.decode import encode
from scoreguard.terminal import progress, spreadsheet_text
from scoreguard.views import Observer

MANIFEST = "attacks.csv"


class Row(Struct, frozen=True):
    source: str
    file: str
    success: bool
    label: int
    predicted: int
    norm: float
    queries: int


class AttackedFiles:
    """Refuses at once what it may not replace. An earlier run stays whole until the new one is."""

    def __init__(self, survey: Survey, folder: RunFolder) -> None:
        assert folder.path is not None
        self._survey, self._folder, self._out = survey, folder, folder.path
        self._staging = self._out / UNFINISHED / "attacked"
        rows = survey.rows[survey.correct].tolist()
        stems = (re.sub(r"[^\w-]+", "_", Path(survey.images.name(row)).stem) for row in rows)
        self._names = {
            row: f"{row:06d}-{stem[:40]}.png" for row, stem in zip(rows, stems, strict=True)
        }
        manifest = self._out / MANIFEST
        text = manifest.read_text("utf-8", "replace") if manifest.is_file() else ""
        # Whole cells, however a spreadsheet has saved them, and not the end of a source's path.
        self._stale = [
            self._out / name for name in re.findall(r'(?<=[,;\t"])\d{6,}-[\w-]*\.png', text)
        ]
        touched = [*(self._out / name for name in self._names.values()), *self._stale]
        refuse_inputs(touched, [*survey.classifier.files, *survey.images.files])
        refuse_existing(*touched, overwrite=folder.overwrite)

    def write(self, attack: Attack, show: bool) -> list[Row]:
        with progress(attack.name, len(self._names), show=show) as advance:
            rows = list(self._attacked(attack, advance))
        writer = csv.writer(text := io.StringIO())
        writer.writerow(Row.__struct_fields__)
        writer.writerows((spreadsheet_text(row.source), *structs.astuple(row)[1:]) for row in rows)
        for path in self._stale:
            path.unlink(missing_ok=True)
        # The manifest comes first, so that a kill leaves no file that it does not list.
        moves = {row.file: (self._staging / row.file).replace for row in rows if row.success}
        self._folder.publish(
            {MANIFEST: partial(write_bytes, content=text.getvalue().encode()), **moves}
        )
        return rows

    def _attacked(self, attack: Attack, advance: Callable[[int], None]) -> Iterator[Row]:
        survey, runner = self._survey, self._survey.runner
        correct, size = np.flatnonzero(survey.correct), 4 * runner.batch_size
        for start in range(0, len(correct), size):
            chosen = correct[start : start + size]
            result = run(attack, survey.sample(chosen), advance)
            contents, logits = list(map(encode, result.images.numpy())), result.logits.numpy()
            if (
                runner.frame.always_resizes
            ):  # The service resamples files, which may undo an attack.
                pixels = from_sequence(contents).read(range(len(contents)), runner.frame).pixels
                logits = Observer().pixels(runner, pixels).logits[:, 0]
            for i, row in enumerate(survey.rows[chosen].tolist()):
                label, predicted = int(survey.labels[chosen[i]]), int(logits[i].argmax())
                success = (
                    bool(result.success[i] and np.isfinite(logits[i]).all()) and predicted != label
                )
                if file := self._names[row] if success else "":
                    write_bytes(self._staging / file, contents[i])
                cost = float(result.norm[i]), int(result.queries[i])
                yield Row(survey.images.name(row), file, success, label, predicted, *cost)
