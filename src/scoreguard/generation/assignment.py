"""Who gets which attack or harmless change, cut into shards."""

import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from scoreguard.attacks.registry import Recipe
from scoreguard.attacks.sample import Sample
from scoreguard.detection.gates import validates
from scoreguard.generation.own_images import OwnImages
from scoreguard.generation.shards import Shard
from scoreguard.generation.survey import Survey
from scoreguard.images import harmless
from scoreguard.scores.sides import RARE, rare_classes
from scoreguard.scores.table import CALIBRATION, CLEAN, FIT, HARMLESS, OWN, OWN_HARMLESS, TEST
from scoreguard.texture.training import MOST_PIXELS

Mask = NDArray[np.bool_]
_FEWEST_PER_PART = 40
"""Every attack gets this many images of a part, if it has them, whatever its share."""
_MOST_COPIES = 8


class _Sizes(NamedTuple):
    """Numbers of images, beyond which more were seen to add time and little else."""

    trial: int
    changed: int
    """Of the test part, for each harmless change."""
    fitted: int
    """Of more fitting images, the attacked and changed ones grow as the root of their number."""
    fewest_fitted: int


_SMALL, _LARGE = _Sizes(200, 250, 300, 40), _Sizes(80, 100, 100, 20)


@dataclass(frozen=True)
class Assignment:
    survey: Survey
    parts: NDArray[np.str_]
    own: Sequence[OwnImages]
    rare: Sequence[int]
    seed: int
    as_in_paper: bool
    harmless_shares: Mapping[str, float]
    """The share of the fitting images that get each harmless change."""
    can_thin: bool
    """Whether the detector does as well with fewer of the fitting images attacked and changed."""

    @property
    def scarce(self) -> Sequence[int]:
        """The classes whose images count for more than their number."""
        return self.rare or self.survey.protected

    @property
    def is_lopsided(self) -> bool:
        survey = self.survey
        return bool(self.rare or set(survey.protected) & set(rare_classes(survey.labels)))

    def sample(self, part: str, count: int, side: str | None) -> Sample:
        """Up to `count` correctly classified images of one part, from `side` if it has any."""
        usable = (self.parts == part) & self.survey.correct
        rows = np.flatnonzero(on_side if (on_side := usable & self._on(side)).any() else usable)
        return self.survey.sample(
            np.sort(np.random.default_rng(self.seed).permutation(rows)[:count])
        )

    def gate_training(self, *, with_harmless: bool) -> Sample:
        """The fitting images that may train a gate's network, with scarce ones among them."""
        survey = self.survey
        usable = (self.parts == FIT) & ~validates(survey.rows)
        most = max(MOST_PIXELS // math.prod(survey.runner.frame.size), 64)
        samples = [survey.sample(np.sort(survey.balanced(usable, self.scarce, self.seed)[:most]))]
        for own in (each for each in self.own if with_harmless and each.name == OWN_HARMLESS):
            rows = np.flatnonzero((own.parts == FIT) & ~validates(own.sources))
            rows = np.random.default_rng(self.seed).permutation(rows)[: most // 2]
            samples += [own.survey.sample(np.sort(rows))] if len(rows) else []
        fields = ((each.images, each.labels, each.logits) for each in samples)
        return Sample(survey.runner, *map(torch.cat, zip(*fields, strict=True)))

    def trial(self) -> NDArray[np.int64]:
        """The fitting images on which views are chosen."""
        most = self._sizes.trial * (3 if self.as_in_paper else 2 if self._needs_all else 1)
        rng, fitting = np.random.default_rng(self.seed), self.parts == FIT
        trial = rng.permutation(self.survey.rows[fitting])[:most]
        if self.scarce:
            scarce = self.survey.rows[fitting & np.isin(self.survey.labels, self.scarce)]
            trial = np.union1d(trial, rng.permutation(scarce)[: most // 2])
        for own in self.own:  # These may be few, and need not come from the clean images.
            trial = np.union1d(trial, rng.permutation(own.sources[own.parts == FIT])[:most])
        return trial

    def shards(
        self,
        recipes: Sequence[Recipe],
        sources: Sequence[int] | NDArray[np.int64],
        size: int,
        *,
        invert: bool,
    ) -> Iterator[Shard]:
        """The work on `sources` or, with `invert`, on all other images, `size` at a time."""
        survey, everyone = self.survey, np.ones(len(self.survey), dtype=bool)
        columns = survey.rows, survey.rows, survey.labels, self.parts, survey.logits
        plain = Shard(CLEAN, None, *columns, self.seed)
        whole = [(plain, everyone)]
        for kind in () if self.as_in_paper else harmless.KINDS:
            share = self.harmless_shares.get(kind)
            shares = {FIT: share * self._thinning} if share else {}
            shares[TEST] = self._sizes.changed / max(int((self.parts == TEST).sum()), 1)
            whole.append((replace(plain, name=HARMLESS + kind), self._draw(kind, everyone, shares)))
        for recipe in recipes:
            attacked = replace(plain, name=recipe.name, attack=recipe.attack)
            whole += [
                (replace(attacked, copy=n), rows) for n, rows in enumerate(self._victims(recipe))
            ]
        for own in self.own:
            columns = own.survey.rows, own.sources, own.labels, own.parts, own.survey.logits
            chosen = (own.parts != CALIBRATION) | (own.name != OWN)
            whole.append((Shard(own.name, None, *columns, self.seed), chosen))
        for shard, chosen in whole:
            rows = np.flatnonzero(chosen & np.isin(shard.sources, sources, invert=invert))
            for part in np.array_split(rows, math.ceil(len(rows) / size)) if len(rows) else ():
                yield shard.select(part)

    @property
    def _sizes(self) -> _Sizes:
        return _SMALL if self.survey.runner.frame.is_small else _LARGE

    @property
    def _needs_all(self) -> bool:
        return bool(self.scarce) or not self.can_thin

    @property
    def _thinning(self) -> float:
        count = max(int((self.parts == FIT).sum()), 1)
        return 1 if self._needs_all else min((self._sizes.fitted / count) ** 0.5, 1)

    def _on(self, side: str | None) -> Mask:
        is_rare = np.isin(self.survey.labels, self.rare)
        return self.survey.is_target if side is None else is_rare == (side == RARE)

    def _victims(self, recipe: Recipe) -> list[Mask]:
        """Whom it attacks. Scarce images come again in copies, to match the others in number."""
        eligible = self.survey.correct | self.as_in_paper
        own_side = eligible & self._on(recipe.side)
        parts = (FIT, TEST) if recipe.is_fitted else (TEST,)
        if recipe.side != RARE and not self.survey.protected:
            fitted = recipe.share * (self._thinning if recipe.share < 1 else 1)
            shares = {part: fitted if part == FIT else recipe.share for part in parts}
            return [self._draw(recipe.name, own_side, shares)]
        own, others = int(own_side.sum()), int((eligible & ~own_side).sum())
        wanted = recipe.share * max(others / 2 / max(own, 1), bool(self.survey.protected))
        copies = min(max(math.ceil(wanted), 1), _MOST_COPIES)
        # An attack on a calibration image moves no threshold, and makes the measurement steadier.
        shares = dict.fromkeys((*parts, CALIBRATION), wanted / copies)
        return [self._draw(f"{recipe.name} {copy}", own_side, shares) for copy in range(copies)]

    def _draw(self, name: str, eligible: Mask, shares: dict[str, float]) -> Mask:
        rng = np.random.default_rng([self.seed, zlib.crc32(name.encode())])
        chosen = np.zeros_like(eligible)
        for part, share in shares.items():
            rows = rng.permutation(np.flatnonzero(eligible & (self.parts == part)))
            fewest = self._sizes.fewest_fitted if part == FIT else _FEWEST_PER_PART
            chosen[rows[: max(math.ceil(share * len(rows)), fewest)]] = True
        return chosen
