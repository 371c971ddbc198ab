"""Making a score table: who gets which attack, cut into shards that are kept as they finish."""

import hashlib
import math
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scoreguard import __version__
from scoreguard.attacks.driver import Sample
from scoreguard.data import harmless
from scoreguard.data.image_set import ImageSet
from scoreguard.detection.sides import COMMON, RARE
from scoreguard.detection.splits import CALIBRATION, FIT, TEST
from scoreguard.detection.table import CLEAN, HARMLESS, OWN, ScoreTable
from scoreguard.detection.training import choose_views
from scoreguard.errors import InputError
from scoreguard.models.classifier import Classifier
from scoreguard.models.runner import Runner
from scoreguard.pipeline import mixture
from scoreguard.pipeline.attachment import describe_preprocessing
from scoreguard.pipeline.mixture import Recipe, Wanted
from scoreguard.pipeline.own_attacks import OwnAttacks
from scoreguard.pipeline.run_folder import RunFolder
from scoreguard.pipeline.shards import Shard, Workers, local_workers
from scoreguard.pipeline.survey import Survey
from scoreguard.terminal import notify, progress
from scoreguard.views import LIBRARY

_HARMLESS_SHARES = {"noise": 1.0, "jpeg": 0.5, "resize": 0.2}
_FEWEST_PER_PART = 40
"""Every attack gets this many images of a part, if it has them, whatever its share."""
_MOST_COPIES = 8


@dataclass(frozen=True)
class Generation:
    runner: Runner
    survey: Survey
    parts: NDArray[np.str_]
    own: OwnAttacks | None
    folder: RunFolder
    workers: Workers
    seed: int
    show: bool
    as_in_paper: bool = False
    """Attack misclassified images too, count failed attacks, and make no harmless changes."""
    rare: Sequence[int] = ()
    """The classes whose images are tuned to and attacked apart from the others."""

    def claim(self, classifier: Classifier, wanted: Wanted, **settings: Any) -> None:
        """Tie the run folder to everything that its shards depend on."""
        data: list[NDArray[Any]] = [
            self.survey.rows,
            self.survey.digests,
            self.survey.thumbnails,
            self.survey.labels,
        ]
        data += [self.own.survey.digests, self.own.success] if self.own else []
        self.folder.claim(
            {
                "scoreguard version": __version__,
                "model": classifier.weights_digest() if self.folder.path else None,
                "model behaviour": np.nan_to_num(self.runner.fingerprint).tolist(),
                "preprocessing": [
                    repr(replace(self.runner.frame, resize=None)),
                    vars(self.runner.adapter.normalisation),
                    describe_preprocessing(classifier, self.runner.frame),
                ],
                "data": hashlib.sha256(b"".join(part.tobytes() for part in data)).hexdigest(),
                "seed": self.seed,
                "attacks": wanted.to_json(),
                **settings,
            }
        )

    def sample(self, part: str, count: int, side: str | None = None) -> Sample:
        """Up to `count` correctly classified images of one part, from `side` if it has any."""
        usable = (self.parts == part) & self.survey.correct
        rows = np.flatnonzero(
            usable & self._on(side) if (usable & self._on(side)).any() else usable
        )
        if not len(rows):
            raise InputError(
                "the model classifies none of these images correctly, so none can be attacked"
            )
        return self.survey.sample(
            self.runner, np.sort(np.random.default_rng(self.seed).permutation(rows)[:count])
        )

    def recipes(
        self, wanted: Wanted, part: str, counts: Sequence[int] | None = None
    ) -> list[Recipe]:
        """The wanted attacks, tuned to the model on images of `part`, for each side.

        `counts` says on how many images to tune each of `wanted.recipes`.
        """
        shrink, is_lopsided = 1 if self._is_small else 4, bool(self.rare)
        usual = [min(max(len(self.survey) // 5, 96), 400) // shrink] * len(wanted.recipes)

        def tuned_to(side: str | None) -> list[Recipe]:
            sample = cache(partial(self.sample, part, side=side))
            found = []
            if wanted.has_default:
                found = mixture.default_mixture(
                    sample(96 // shrink), self.seed, is_lopsided=is_lopsided
                )
            for recipe, count in zip(wanted.recipes, counts or usual, strict=True):
                found.append(mixture.tuned(recipe, sample(count), is_lopsided=is_lopsided))
            return [replace(recipe, side=side) for recipe in mixture.named_apart(found)]

        def tune() -> list[dict[str, Any]]:
            sides = (COMMON, RARE) if self.rare else (None,)
            return [recipe.to_json() for side in sides for recipe in tuned_to(side)]

        if not (wanted.has_default or wanted.recipes):
            return []
        if self.show:
            notify("Tuning the attacks to the model.")
        return [Recipe.from_json(stored) for stored in self.folder.remembered("attacks", tune)]

    def table(
        self,
        title: str,
        recipes: Sequence[Recipe],
        views: Sequence[str],
        among: Callable[[NDArray[np.int64]], NDArray[np.bool_]] = lambda sources: sources >= 0,
        *,
        fit_harmless: bool = True,
    ) -> ScoreTable:
        """Score every row whose source `among` accepts."""
        shards = list(self._shards(recipes, tuple(views), among, fit_harmless))
        tables = {shard.key: self.folder.shard(shard.key) for shard in shards}
        missing = [shard for shard in shards if tables[shard.key] is None]
        work = (
            (shard, self._images(shard).read(shard.rows, self.runner.frame).pixels)
            for shard in missing
        )
        with progress(title, sum(shard.cost for shard in missing), show=self.show) as advance:
            for shard, table in self.workers(work):
                self.folder.store(shard.key, table)
                tables[shard.key] = table
                advance(shard.cost)
        done = [(shard, made) for shard in shards if (made := tables[shard.key]) is not None]
        joined = ScoreTable.join(
            [
                self.own.annotate(table, shard.rows) if self.own and shard.name == OWN else table
                for shard, table in done
            ]
        )
        info: dict[str, Any] = {"views": list(views), "rare": list(self.rare), "attacks": {}}
        for recipe in recipes:
            key = "rare_attacks" if recipe.side == RARE else "attacks"
            info.setdefault(key, {})[recipe.name] = recipe.attack.settings()
        return replace(joined, info=info)

    def table_with_views(self, recipes: Sequence[Recipe], views: int | Sequence[str]) -> ScoreTable:
        """The table under the named views, or under the best `views` of the library.

        Only some of the fitting images are scored under every candidate.
        """
        if not isinstance(views, int) or views == 0:
            return self.table("Attacking", recipes, () if isinstance(views, int) else views)
        frame, own = self.runner.frame, self.own
        # One large step wipes out a rare class, and only the coarse view brings it back.
        suits = {"reverse-colour": frame.channels > 1, "reverse-coarse": bool(self.rare)}
        candidates = [name for name in LIBRARY if suits.get(name, True)]
        most = 600 if self._is_small else 120
        rng = np.random.default_rng(self.seed)
        trial = rng.permutation(self.survey.rows[self.parts == FIT])[:most]
        if self.rare:
            rare = self.survey.rows[(self.parts == FIT) & self._on(RARE)]
            trial = np.union1d(trial, rng.permutation(rare)[: most // 2])
        if own:  # These may be few, and need not come from the clean images.
            trial = np.union1d(trial, rng.permutation(own.sources[own.parts == FIT])[:most])
        first = self.table("Trying views", recipes, candidates, lambda rows: np.isin(rows, trial))
        counted = replace(first, success=first.success | self.as_in_paper)
        positions = self.folder.remembered("views", lambda: choose_views(counted, views, self.seed))
        chosen = [candidates[position] for position in positions]
        rest = self.table("Attacking", recipes, chosen, lambda rows: ~np.isin(rows, trial))
        return replace(ScoreTable.join([first.with_views(positions), rest]), info=rest.info)

    def _on(self, side: str | None) -> NDArray[np.bool_]:
        is_rare = np.isin(self.survey.labels, self.rare)
        return np.ones_like(is_rare) if side is None else is_rare == (side == RARE)

    @property
    def _is_small(self) -> bool:
        return self.runner.frame.height * self.runner.frame.width <= 96 * 96

    def _images(self, shard: Shard) -> ImageSet:
        return self.own.survey.images if self.own and shard.name == OWN else self.survey.images

    def _shards(
        self,
        recipes: Sequence[Recipe],
        views: tuple[str, ...],
        among: Callable[..., Any],
        fit_harmless: bool,
    ) -> Iterator[Shard]:
        seen, everyone = self.survey, np.ones(len(self.survey), dtype=bool)
        plain = Shard(CLEAN, None, seen.rows, seen.rows, seen.labels, self.parts, views, self.seed)
        whole = [(plain, everyone)]
        for kind in () if self.as_in_paper else harmless.KINDS:
            shares = {FIT: _HARMLESS_SHARES[kind], TEST: 1.0} if fit_harmless else {TEST: 1.0}
            whole.append((replace(plain, name=HARMLESS + kind), self._draw(kind, everyone, shares)))
        for recipe in recipes:
            for copy, chosen in enumerate(self._victims(recipe)):
                whole.append(
                    (replace(plain, name=recipe.name, attack=recipe.attack, copy=copy), chosen)
                )
        if own := self.own:
            shard = Shard(
                OWN, None, own.survey.rows, own.sources, own.labels, own.parts, views, self.seed
            )
            whole.append((shard, np.isin(own.parts, (FIT, TEST))))
        # The size depends on the images alone, so that a run can resume on another device.
        size = min(max(2**19 // (self.runner.frame.height * self.runner.frame.width), 32), 512)
        for shard, chosen in whole:
            rows = np.flatnonzero(chosen & among(shard.sources))
            for part in np.array_split(rows, math.ceil(len(rows) / size)) if len(rows) else ():
                yield shard.select(part)

    def _victims(self, recipe: Recipe) -> list[NDArray[np.bool_]]:
        """Whom it attacks. Rare images come again in copies, to match the number of the others."""
        eligible = self.survey.correct | self.as_in_paper
        shares = {FIT: recipe.share, TEST: recipe.share}
        if recipe.side != RARE:
            return [self._draw(recipe.name, eligible & self._on(recipe.side), shares)]
        rare = eligible & self._on(RARE)
        # An attack on a calibration image moves no threshold, and makes the measurement steadier.
        shares[CALIBRATION] = recipe.share
        wanted = recipe.share * (eligible & ~rare).sum() / 2 / max(rare.sum(), 1)
        copies = min(math.ceil(wanted), _MOST_COPIES)
        shares = dict.fromkeys(shares, wanted / max(copies, 1))
        return [self._draw(f"{recipe.name} {copy}", rare, shares) for copy in range(max(copies, 1))]

    def _draw(
        self, name: str, eligible: NDArray[np.bool_], shares: dict[str, float]
    ) -> NDArray[np.bool_]:
        rng = np.random.default_rng([self.seed, zlib.crc32(name.encode())])
        chosen = np.zeros_like(eligible)
        for part, share in shares.items():
            rows = rng.permutation(np.flatnonzero(eligible & (self.parts == part)))
            chosen[rows[: max(math.ceil(share * len(rows)), _FEWEST_PER_PART)]] = True
        return chosen


@contextmanager
def open_workers(classifier: Classifier, runner: Runner, ray: str | None) -> Iterator[Workers]:
    if ray is None:
        yield local_workers(runner)
        return
    from scoreguard.pipeline.ray_workers import ray_workers

    with ray_workers(classifier, runner, ray) as workers:
        yield workers
