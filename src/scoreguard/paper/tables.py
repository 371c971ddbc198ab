"""Tables 1 to 3 from score tables, by the paper's rules: failed attacks count, each row has its
own detector, and that detector decides at zero."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from scoreguard.detection.methods import BASELINES, METHODS, Method
from scoreguard.detection.svm import Tuning
from scoreguard.detection.training import in_blocks
from scoreguard.errors import InputError
from scoreguard.evaluation.rates import Rate, accuracy_and_f1, rate
from scoreguard.files import PathLike, write_bytes
from scoreguard.generation.run_folder import SCORES, open_run
from scoreguard.paper import published
from scoreguard.paper.markdown import markdown
from scoreguard.paper.results import FORMAT_VERSION, AttackRow, DetectionRow, Network, Tables
from scoreguard.records import Json, to_json, write_json
from scoreguard.scores.table import FIT, TEST, ScoreTable

OUTPUTS = ("tables.json", "tables.md")
_RESAMPLES = 500


def recompute(
    scores: PathLike,
    out: PathLike | None = None,
    *,
    models: Sequence[str] = tuple(published.NETWORKS),
    overwrite: bool = False,
) -> Json:
    """The tables for those of `models` that have a `scores/NETWORK/scores.parquet`.

    >>> tables = paper.recompute(paper_run, models=["resnet18"])
    >>> list(tables["networks"]["resnet18"]["attacks"])
    ['FGSM', 'BIM', 'Boundary', 'CW']
    """
    paths = {name: Path(scores) / name / SCORES for name in published.networks(models)}
    found = {name: ScoreTable.read(path) for name, path in paths.items() if path.exists()}
    if not found or not all(table.provenance.protocol for table in found.values()):
        wanted = " or ".join(f"{name}/{SCORES}" for name in paths)
        raise InputError(f"{scores} holds no {wanted} that `scoreguard reproduce` wrote")
    with open_run(out, OUTPUTS, overwrite=overwrite) as folder:
        result = compute(found)
        folder.publish(outputs(result))
    return to_json(result)


def outputs(result: Tables) -> dict[str, Callable[[Path], None]]:
    return {
        "tables.json": partial(write_json, content=result),
        "tables.md": partial(write_bytes, content=markdown(result).encode()),
    }


def compute(tables: Mapping[str, ScoreTable]) -> Tables:
    return Tables(FORMAT_VERSION, {name: _network(table) for name, table in tables.items()})


def _network(table: ScoreTable) -> Network:
    attacks, made = {name: _attack(table, name) for name in published.ATTACKS}, table.provenance
    rows = {row: balanced(table, row.split("+")) for row in (*published.ATTACKS, *published.PAIRS)}
    detection = {
        row: DetectionRow(
            int((each.part == TEST).sum()), *(_detection(each, METHODS[name]) for name in BASELINES)
        )
        for row, each in rows.items()
    }
    return Network(made.protocol or {}, made.accuracy or 0, made.views, attacks, detection)


def _attack(table: ScoreTable, attack: str) -> AttackRow:
    right, rows = table.logits[:, 0].argmax(axis=1) == table.label, table.attack == attack
    could_fall = rows & np.isin(table.source, table.source[table.is_clean & right])
    rates = rate(right[rows]), rate(table.success[could_fall])
    return AttackRow(table.provenance.attacks[attack], *rates, float(table.l2[rows].mean()))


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


def _detection(table: ScoreTable, method: Method) -> dict[str, Rate]:
    test = table[table.part == TEST]
    features, rule = method.train(table[table.part == FIT], Tuning(for_accuracy=True))
    called, attacked = rule(in_blocks(features, test.logits)) > 0, test.is_attacked
    # Intervals come from resampling source images, each with its clean and its perturbed row.
    pairs = np.argsort(test.source).reshape(-1, 2)
    resamples = np.random.default_rng(0).choice(pairs, (_RESAMPLES, len(pairs)))
    spread = [accuracy_and_f1(called[rows.ravel()], attacked[rows.ravel()]) for rows in resamples]
    low, high = np.quantile(spread, [0.025, 0.975], axis=0).tolist()
    if (called == attacked).all():  # Then every resample is faultless, which proves too much.
        low = [rate(called == attacked).low or 0.0] * 2
    figures = zip(("accuracy", "f1"), accuracy_and_f1(called, attacked), low, high, strict=True)
    return {name: Rate(value, least, most, len(test)) for name, value, least, most in figures}
