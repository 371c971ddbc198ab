"""Who gets which attack or harmless change, cut into shards."""

import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from scoreguard.attacks.registry import Recipe
from scoreguard.attacks.sample import Sample
from scoreguard.detection.gates import validates
from scoreguard.generation.own_attacks import OwnAttacks
from scoreguard.generation.shards import Shard
from scoreguard.generation.survey import Survey
from scoreguard.images import harmless
from scoreguard.scores.sides import RARE
from scoreguard.scores.table import CALIBRATION, CLEAN, FIT, HARMLESS, OWN, TEST
from scoreguard.texture.training import MOST_PIXELS

Mask = NDArray[np.bool_]
_FEWEST_PER_PART = 40
"""Every attack gets this many images of a part, if it has them, whatever its share."""
_MOST_COPIES = 8


@dataclass(frozen=True)
class Assignment:
    survey: Survey
    parts: NDArray[np.str_]
    own: OwnAttacks | None
    rare: Sequence[int]
    seed: int
    as_in_paper: bool
    harmless_shares: Mapping[str, float]
    """The share of the fitting images that get each harmless change."""

    def sample(self, part: str, count: int, side: str | None) -> Sample:
        """Up to `count` correctly classified images of one part, from `side` if it has any."""
        usable = (self.parts == part) & self.survey.correct
        rows = np.flatnonzero(on_side if (on_side := usable & self._on(side)).any() else usable)
        return self.survey.sample(
            np.sort(np.random.default_rng(self.seed).permutation(rows)[:count])
        )

    def gate_training(self) -> Sample:
        """The fitting images that may train a gate's network, with rare ones among them."""
        survey = self.survey
        usable = (self.parts == FIT) & ~validates(survey.rows)
        most = max(MOST_PIXELS // math.prod(survey.runner.frame.size), 64)
        return survey.sample(np.sort(survey.balanced(usable, self.rare, self.seed)[:most]))

    def trial(self, most: int) -> NDArray[np.int64]:
        """The fitting images on which views are chosen."""
        rng, fitting = np.random.default_rng(self.seed), self.parts == FIT
        trial = rng.permutation(self.survey.rows[fitting])[:most]
        if self.rare:
            rare = self.survey.rows[fitting & self._on(RARE)]
            trial = np.union1d(trial, rng.permutation(rare)[: most // 2])
        if own := self.own:  # These may be few, and need not come from the clean images.
            trial = np.union1d(trial, rng.permutation(own.sources[own.parts == FIT])[:most])
        return trial

    def shards(
        self, recipes: Sequence[Recipe], sources: Sequence[int] | NDArray[np.int64], *, invert: bool
    ) -> Iterator[Shard]:
        """The work on `sources` or, with `invert`, on all other images."""
        survey, everyone = self.survey, np.ones(len(self.survey), dtype=bool)
        plain = Shard(CLEAN, None, survey.rows, survey.rows, survey.labels, self.parts, self.seed)
        whole = [(plain, everyone)]
        for kind in () if self.as_in_paper else harmless.KINDS:
            share = self.harmless_shares.get(kind)
            shares = {FIT: share, TEST: 1.0} if share else {TEST: 1.0}
            whole.append((replace(plain, name=HARMLESS + kind), self._draw(kind, everyone, shares)))
        for recipe in recipes:
            attacked = replace(plain, name=recipe.name, attack=recipe.attack)
            whole += [
                (replace(attacked, copy=n), rows) for n, rows in enumerate(self._victims(recipe))
            ]
        if own := self.own:
            shard = Shard(OWN, None, own.survey.rows, own.sources, own.labels, own.parts, self.seed)
            whole.append((shard, np.isin(own.parts, (FIT, TEST))))
        # The size depends on the images alone, so that a run can resume on another device.
        size = min(max(2**19 // math.prod(survey.runner.frame.size), 32), 512)
        for shard, chosen in whole:
            rows = np.flatnonzero(chosen & np.isin(shard.sources, sources, invert=invert))
            for part in np.array_split(rows, math.ceil(len(rows) / size)) if len(rows) else ():
                yield shard.select(part)

    def _on(self, side: str | None) -> Mask:
        is_rare = np.isin(self.survey.labels, self.rare)
        return np.ones_like(is_rare) if side is None else is_rare == (side == RARE)

    def _victims(self, recipe: Recipe) -> list[Mask]:
        """Whom it attacks. Rare images come again in copies, to match the number of the others."""
        eligible = self.survey.correct | self.as_in_paper
        own_side = eligible & self._on(recipe.side)
        parts = (FIT, TEST) if recipe.is_fitted else (TEST,)
        if recipe.side != RARE:
            return [self._draw(recipe.name, own_side, dict.fromkeys(parts, recipe.share))]
        wanted = recipe.share * int((eligible & ~own_side).sum()) / 2 / max(int(own_side.sum()), 1)
        copies = min(max(math.ceil(wanted), 1), _MOST_COPIES)
        # An attack on a calibration image moves no threshold, and makes the measurement steadier.
        shares = dict.fromkeys((*parts, CALIBRATION), wanted / copies)
        return [self._draw(f"{recipe.name} {copy}", own_side, shares) for copy in range(copies)]

    def _draw(self, name: str, eligible: Mask, shares: dict[str, float]) -> Mask:
        rng = np.random.default_rng([self.seed, zlib.crc32(name.encode())])
        chosen = np.zeros_like(eligible)
        for part, share in shares.items():
            rows = rng.permutation(np.flatnonzero(eligible & (self.parts == part)))
            chosen[rows[: max(math.ceil(share * len(rows)), _FEWEST_PER_PART)]] = True
        return chosen
