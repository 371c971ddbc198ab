"""Writing attacked images to a folder."""

import csv
import io
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from scoreguard.attacks import Attack
from scoreguard.attacks.driver import run
from scoreguard.data.arrays import from_sequence
from scoreguard.data.decode import encode
from scoreguard.data.sources import open_images
from scoreguard.detection.sides import rare_classes
from scoreguard.errors import InputError
from scoreguard.files import PathLike, refuse_existing, refuse_inputs, write_bytes
from scoreguard.models.classifier import as_classifier
from scoreguard.models.context import neutral
from scoreguard.models.runner import Runner
from scoreguard.pipeline import mixture
from scoreguard.pipeline.run_folder import UNFINISHED, open_run
from scoreguard.pipeline.shards import view_logits
from scoreguard.pipeline.survey import Survey, survey_clean
from scoreguard.terminal import notify, spreadsheet_text
from scoreguard.terminal import progress as progress_bar

MANIFEST = "attacks.csv"
_COLUMNS = ("source", "file", "success", "label", "predicted", "norm", "queries")
_UNSAFE = r"[^\w-]+"


@neutral()
def write_attacked(
    model: Any,
    images: Any,
    out: PathLike,
    attack: str | Attack = "pgd",
    *,
    labels: Any = None,
    limit: int | None = None,
    seed: int = 0,
    use_labels: bool = True,
    overwrite: bool = False,
    progress: bool = True,
) -> list[dict[str, Any]]:
    """Attack the correctly classified images, and save each success as a PNG in `out`.

    Returns the rows of `out/attacks.csv`, one for each image that was attacked.
    """
    recipes = mixture.parse(attack, seed)
    if len(recipes) != 1 or not recipes[0].attack.quantize:
        raise InputError(
            "name exactly one attack, and leave quantize on, since PNG files hold 8 bits"
        )
    with open_run(out, [MANIFEST], overwrite=overwrite) as folder:
        classifier = as_classifier(model)
        source = open_images(images, labels, channels=classifier.loaded.channels).sample(
            limit, seed
        )
        runner = classifier.runner_for(source)
        names = classifier.class_names(runner.classes)
        seen = survey_clean(source, runner, names, use_labels=use_labels, show=progress)
        for notice in seen.notices:
            notify(notice)
        files = {
            row: f"{row:06d}-{re.sub(_UNSAFE, '_', Path(source.name(row)).stem)[:40]}.png"
            for row in seen.rows[seen.correct].tolist()
        }
        stale = _earlier_files(Path(out))
        touched = [Path(out) / name for name in (*files.values(), *stale)]
        refuse_inputs(touched, [*classifier.files, *source.files])
        refuse_existing(*touched, overwrite=overwrite)

        tuning = np.sort(
            np.random.default_rng(seed).permutation(len(seen))[: 2 * runner.batch_size]
        )
        is_lopsided = bool(rare_classes(seen.labels))
        recipe = mixture.tuned(recipes[0], seen.sample(runner, tuning), is_lopsided=is_lopsided)
        # The earlier run stays whole until this one is.
        staging = Path(out) / UNFINISHED / "attacked"
        with progress_bar(recipe.name, len(files), show=progress) as advance:
            records = list(_attacked(recipe.attack, seen, runner, files, staging, advance))
        for name in stale:
            (Path(out) / name).unlink(missing_ok=True)
        # The manifest comes first, so that a kill leaves no file that it does not list.
        moves = {r["file"]: (staging / r["file"]).replace for r in records if r["success"]}
        folder.publish({MANIFEST: partial(write_bytes, content=_manifest(records)), **moves})
    return records


def _attacked(
    attack: Attack,
    seen: Survey,
    runner: Runner,
    files: dict[int, str],
    folder: Path,
    advance: Callable[[int], None],
) -> Iterator[dict[str, Any]]:
    correct, size = np.flatnonzero(seen.correct), 4 * runner.batch_size
    for start in range(0, len(correct), size):
        chosen = correct[start : start + size]
        result = run(attack, seen.sample(runner, chosen), advance)
        contents, logits = [encode(image) for image in result.images.numpy()], result.logits
        if (
            runner.frame.always_resizes
        ):  # The service resamples the files, which may undo an attack.
            pixels = from_sequence(contents).read(range(len(contents)), runner.frame).pixels
            logits = torch.from_numpy(view_logits(runner, (), pixels)[:, 0])
        for i, row in enumerate(seen.rows[chosen].tolist()):
            label, predicted = int(seen.labels[chosen[i]]), int(logits[i].argmax())
            if (
                success := bool(result.success[i] and logits[i].isfinite().all())
                and predicted != label
            ):
                write_bytes(folder / files[row], contents[i])
            values = seen.images.name(row), files[row] if success else "", success, label, predicted
            yield dict(
                zip(_COLUMNS, (*values, float(result.norm[i]), int(result.queries[i])), strict=True)
            )


def _manifest(records: list[dict[str, Any]]) -> bytes:
    text = io.StringIO()
    writer = csv.DictWriter(text, _COLUMNS)
    writer.writeheader()
    writer.writerows({**record, "source": spreadsheet_text(record["source"])} for record in records)
    return text.getvalue().encode()


def _earlier_files(out: Path) -> list[str]:
    """The pictures that the folder's manifest lists. A spreadsheet may have saved it since."""
    if not (out / MANIFEST).is_file():
        return []
    # A whole cell, and not the end of a path in the column of sources.
    words = re.findall(
        r"(?<=[,;\t\"])\d{6,}-[\w-]*\.png", (out / MANIFEST).read_text("utf-8", "replace")
    )
    return [name for name in dict.fromkeys(words) if (out / name).is_file()]
