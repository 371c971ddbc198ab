"""Writing attacked images to a folder."""

import csv
import io
import re
from pathlib import Path
from typing import Any

import numpy as np

from scoreguard.attacks import Attack
from scoreguard.attacks.driver import run
from scoreguard.data.decode import encode
from scoreguard.data.sources import open_images
from scoreguard.errors import InputError
from scoreguard.files import PathLike, refuse_existing, write_bytes
from scoreguard.models.classifier import as_classifier
from scoreguard.models.context import neutral
from scoreguard.pipeline import mixture
from scoreguard.pipeline.survey import survey_clean
from scoreguard.terminal import notify, spreadsheet_text
from scoreguard.terminal import progress as progress_bar

MANIFEST = "attacks.csv"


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
    refuse_existing(Path(out) / MANIFEST, overwrite=overwrite)
    classifier = as_classifier(model)
    source = open_images(images, labels, channels=classifier.loaded.channels).sample(limit, seed)
    runner = classifier.runner_for(source)
    seen = survey_clean(
        source, runner, classifier.class_names(runner.classes), use_labels=use_labels, show=progress
    )
    for notice in seen.notices:
        notify(notice)
    correct = np.flatnonzero(seen.correct)
    stems = {
        row: re.sub(r"[^\w-]+", "_", Path(source.name(row)).stem)[:40]
        for row in seen.rows[correct].tolist()
    }
    files = {row: f"{row:06d}-{stem}.png" for row, stem in stems.items()}
    refuse_existing(*(Path(out) / file for file in files.values()), overwrite=overwrite)

    tuning = np.sort(np.random.default_rng(seed).permutation(len(seen))[: 2 * runner.batch_size])
    recipe = mixture.tuned(recipes[0], seen.sample(runner, tuning))
    records: list[dict[str, Any]] = []
    with progress_bar(recipe.name, len(correct), show=progress) as advance:
        for start in range(0, len(correct), 4 * runner.batch_size):
            chosen = correct[start : start + 4 * runner.batch_size]
            result = run(recipe.attack, seen.sample(runner, chosen), advance)
            for i, row in enumerate(seen.rows[chosen].tolist()):
                if success := bool(result.success[i]):
                    write_bytes(Path(out) / files[row], encode(result.images[i].numpy()))
                records.append(
                    {
                        "source": source.name(row),
                        "file": files[row] if success else "",
                        "success": success,
                        "label": int(seen.labels[chosen[i]]),
                        "predicted": int(result.logits[i].argmax()),
                        "norm": float(result.norm[i]),
                        "queries": int(result.queries[i]),
                    }
                )
    text = io.StringIO()
    writer = csv.DictWriter(
        text, ["source", "file", "success", "label", "predicted", "norm", "queries"]
    )
    writer.writeheader()
    writer.writerows({**record, "source": spreadsheet_text(record["source"])} for record in records)
    write_bytes(Path(out) / MANIFEST, text.getvalue().encode())
    return records
