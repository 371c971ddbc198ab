"""Tables 1 to 3 from score tables, by the paper's rules: failed attacks count, each row has its
own detector, and that detector decides at zero."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from scoreguard.detection.features import METHODS, in_blocks
from scoreguard.detection.metrics import accuracy_and_f1, rate
from scoreguard.detection.splits import FIT, TEST
from scoreguard.detection.table import ScoreTable
from scoreguard.detection.training import train
from scoreguard.errors import InputError
from scoreguard.files import PathLike, write_bytes, write_json
from scoreguard.paper import published
from scoreguard.paper.markdown import markdown
from scoreguard.pipeline.run_folder import SCORES, open_run

FORMAT_VERSION = 1
OUTPUTS = ("tables.json", "tables.md")
_RESAMPLES = 500


def recompute(
    scores: PathLike,
    out: PathLike | None = None,
    *,
    models: Sequence[str] = tuple(published.NETWORKS),
    overwrite: bool = False,
) -> dict[str, Any]:
    """The tables for those of `models` that have a `scores/NETWORK/scores.parquet`."""
    paths = {name: Path(scores) / name / SCORES for name in published.networks(models)}
    found = {name: ScoreTable.read(path) for name, path in paths.items() if path.exists()}
    if not found or not all("protocol" in table.info for table in found.values()):
        wanted = " or ".join(f"{name}/{SCORES}" for name in paths)
        raise InputError(f"{scores} holds no {wanted} that `scoreguard reproduce` wrote")
    with open_run(out, OUTPUTS, overwrite=overwrite) as folder:
        result = compute(found)
        folder.publish(outputs(result))
    return result


def outputs(result: dict[str, Any]) -> dict[str, Callable[[Path], None]]:
    return {
        "tables.json": partial(write_json, content=result),
        "tables.md": partial(write_bytes, content=markdown(result).encode()),
    }


def compute(tables: Mapping[str, ScoreTable]) -> dict[str, Any]:
    networks = {
        name: {
            "protocol": table.info["protocol"],
            "accuracy": table.info["accuracy"],
            "views": table.info["views"],
            "attacks": {attack: _attack(table, attack) for attack in published.ATTACKS},
            "detection": {
                row: _detection(balanced(table, row.split("+")))
                for row in (*published.ATTACKS, *published.PAIRS)
            },
        }
        for name, table in tables.items()
    }
    return {"format_version": FORMAT_VERSION, "networks": networks}


def _attack(table: ScoreTable, attack: str) -> dict[str, Any]:
    right = table.logits[:, 0].argmax(axis=1) == table.label
    rows = table.attack == attack
    could_fall = rows & np.isin(table.source, table.source[table.is_clean & right])
    return {
        "settings": table.info["attacks"][attack],
        "accuracy": rate(right[rows]),
        "success": rate(table.success[could_fall]),
        "mean_l2": float(table.l2[rows].mean()),
    }


def balanced(table: ScoreTable, attacks: list[str]) -> ScoreTable:
    """Each source image once clean and once perturbed, by each of `attacks` equally often."""
    kept = np.zeros(len(table), dtype=bool)
    for part in (FIT, TEST):
        free = table.part == part
        count = int((free & table.is_clean).sum()) // len(attacks)
        for attack in attacks:
            rows = np.flatnonzero(free & (table.attack == attack))
            rows = np.random.default_rng(0).permutation(rows)[:count]
            kept[rows], count = True, len(rows)
            free &= ~np.isin(table.source, table.source[rows])
    chosen = table[kept | (table.is_clean & np.isin(table.source, table.source[kept]))]
    return replace(chosen, success=np.ones(len(chosen), dtype=bool))


def _detection(table: ScoreTable) -> dict[str, Any]:
    test = table[table.part == TEST]
    # Intervals come from resampling source images, each with its clean and its perturbed row.
    pairs = np.argsort(test.source).reshape(-1, 2)
    resamples = np.random.default_rng(0).choice(pairs, (_RESAMPLES, len(pairs)))
    attacked, result = test.is_attacked, {"test_rows": len(test)}
    measured: dict[str, Any] = {}
    for method in METHODS:
        features, rule = train(table[table.part == FIT], method, 0, for_accuracy=True)
        called = rule(in_blocks(features, test.logits)) > 0
        spread = [
            accuracy_and_f1(called[rows.ravel()], attacked[rows.ravel()]) for rows in resamples
        ]
        low, high = np.quantile(spread, [0.025, 0.975], axis=0).tolist()
        if (called == attacked).all():  # Then every resample is faultless, which proves too much.
            low = [rate(called == attacked)["low"]] * 2
        measured[method] = {
            name: {"rate": value, "low": low[i], "high": high[i]}
            for i, (name, value) in enumerate(
                zip(("accuracy", "f1"), accuracy_and_f1(called, attacked), strict=True)
            )
        }
    return {**result, **measured}
