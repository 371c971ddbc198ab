"""Making a score table: tune the attacks, choose the views, and run the shards that are missing."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from scoreguard import __version__
from scoreguard.attacks import mixture
from scoreguard.attacks.registry import Recipe, Wanted, from_settings, named_apart
from scoreguard.attacks.transfer import surrogates_of
from scoreguard.detection.gates import COPY, TEXTURE
from scoreguard.detection.methods import Method
from scoreguard.generation.assignment import Assignment
from scoreguard.generation.copies import Hardened, hardened
from scoreguard.generation.networks import PLAIN_TEXTURE, Networks
from scoreguard.generation.own_images import read_harmless, read_own_attacks
from scoreguard.generation.ray_workers import ray_workers
from scoreguard.generation.run_folder import RunFolder
from scoreguard.generation.settings import Settings
from scoreguard.generation.shards import Shard, Workers, local_workers, shard_size
from scoreguard.generation.survey import Survey
from scoreguard.hardening.recipe import Hardening
from scoreguard.models.classifier import Classifier
from scoreguard.models.identity import describe_model
from scoreguard.models.trainer import Weights
from scoreguard.scores.kinds import LOGITS, usual_looks
from scoreguard.scores.protection import contested, outward
from scoreguard.scores.provenance import Provenance
from scoreguard.scores.sides import COMMON, RARE, rare_classes
from scoreguard.scores.table import CALIBRATION, FIT, TEST, ScoreTable
from scoreguard.terminal import notify, progress
from scoreguard.texture import training
from scoreguard.views import View

_TEACHER = (
    "The model gives no gradients, so the texture gate learned from {name}. Transfer from it would "
    "be caught too easily, and is not measured; name a second surrogate for that."
)


@dataclass(frozen=True)
class Plan:
    attacks: Wanted
    method: Method
    views: int | Sequence[View]
    """The views to score, or how many of the method's to choose."""
    adversarial: Any = None
    rare: Sequence[int] | None = None
    """The rare classes, where they are not to be read off the labels."""
    as_in_paper: bool = False
    """Attack misclassified images too, count failed attacks, and make no harmless changes."""
    tuning_counts: Sequence[int] | None = None
    """On how many images to tune each attack."""
    networks: Networks = field(default_factory=Networks)
    """The gates' networks that are there already."""
    trains_texture: bool = False
    copy: Hardening | Classifier | None = None
    """How to train a hardened copy, or the robust model that stands in for one."""
    harmless: Any = None
    fpr: float = 0.05

    @property
    def is_low_rate(self) -> bool:
        return self.fpr <= training.LOW_RATE

    @property
    def can_thin(self) -> bool:
        return self.trains_texture and not self.is_low_rate

    @property
    def harmless_shares(self) -> dict[str, float]:
        """Strong noise hides large one-step attacks from the scores, so it is fitted as clean only
        where the texture gate is there to catch those."""
        shares = {"noise": 1.0, "jpeg": 0.5, "resize": 0.2} if self.method.learns_harmless else {}
        return shares | ({"strong-noise": 0.4} if self.trains_texture else {})


@dataclass(frozen=True)
class Scored:
    table: ScoreTable
    survey: Survey
    parts: NDArray[np.str_]
    recipes: Sequence[Recipe]
    views: Sequence[View]
    networks: Networks
    notices: list[str]
    plain: tuple[ScoreTable, Mapping[str, Weights]]
    """The table and the networks as they would be without the user's harmless images."""


def generate(
    survey: Survey, parts: NDArray[np.str_], plan: Plan, folder: RunFolder, settings: Settings
) -> Scored:
    """Score the surveyed images, clean and attacked. What `folder` holds already is kept."""
    models = [survey.classifier, *surrogates_of(r.attack for r in plan.attacks.recipes)]
    inputs = filter(None, [*models, survey.images, plan.copy, plan.networks.hardened_model])
    folder.spare(
        [*(file for each in inputs for file in each.files), plan.adversarial, plan.harmless]
    )
    survey.require_targets()
    readers = (read_own_attacks, plan.adversarial), (read_harmless, plan.harmless)
    own = [read(given, survey, parts, settings) for read, given in readers if given is not None]
    notices = [*survey.notices, *(notice for each in own for notice in each.notices)]
    teacher = None
    if plan.trains_texture and not survey.runner.has_gradients and len(models) > 1:
        plan, teacher = _not_measuring(plan, models[1]), models[1]
        notices.append(_TEACHER.format(name=teacher.name))
    for notice in notices[len(survey.notices) :]:
        notify(notice)
    rare = rare_classes(survey.labels) if plan.rare is None else plan.rare
    rare = [] if survey.protected else rare
    assignment = Assignment(
        survey,
        parts,
        own,
        rare,
        settings.seed,
        plan.as_in_paper,
        plan.harmless_shares,
        plan.can_thin,
    )
    with (
        ray_workers(survey.classifier, survey.runner, settings.ray)
        if settings.ray
        else local_workers(survey.runner)
    ) as workers:
        work = _Work(assignment, plan, folder, workers, settings.progress)
        work.claim()
        # First, since it is the likeliest to stop.
        copy = hardened(plan.copy, assignment, folder, settings.progress) if plan.copy else None
        recipes, weights = work.recipes(), dict(plan.networks.weights)
        if plan.trains_texture:
            shown = (PLAIN_TEXTURE, TEXTURE) if plan.harmless is not None else (TEXTURE,)
            weights |= {name: work.texture(name, teacher) for name in shown}
        if copy:
            weights[COPY], notices = copy.weights, notices + copy.notices
        networks = Networks(weights, copy.model if copy else plan.networks.hardened_model)
        table, views = replace(work, plan=replace(plan, networks=networks)).table(recipes)
    provenance = _provenance(table, assignment, plan, recipes, views, copy)
    table = outward(replace(table, provenance=provenance))
    (table, weights), plain = [_with_texture(table, weights, k) for k in (TEXTURE, PLAIN_TEXTURE)]
    networks = Networks(weights, networks.hardened_model)
    return Scored(table, survey, parts, recipes, views, networks, notices, plain)


def _with_texture(
    table: ScoreTable, weights: Mapping[str, Weights], chosen: str
) -> tuple[ScoreTable, dict[str, Weights]]:
    """Where there are two texture networks, the `chosen` one alone."""

    def kept[Value](named: Mapping[str, Value]) -> dict[str, Value]:
        others = {name: each for name, each in named.items() if name != PLAIN_TEXTURE}
        return others | ({TEXTURE: named[chosen]} if chosen in named else {})

    provenance = structs.replace(table.provenance, gates=kept(table.provenance.gates))
    return replace(table, gates=kept(table.gates), provenance=provenance), kept(weights)


def _not_measuring(plan: Plan, surrogate: Classifier) -> Plan:
    recipes = plan.attacks.recipes
    kept = [r for r in recipes if r.is_fitted or surrogate not in surrogates_of([r.attack])]
    return replace(plan, attacks=replace(plan.attacks, recipes=kept))


def _provenance(
    table: ScoreTable,
    assignment: Assignment,
    plan: Plan,
    recipes: Sequence[Recipe],
    views: Sequence[View],
    copy: Hardened | None,
) -> Provenance:
    survey, parts, runner = assignment.survey, assignment.parts, assignment.survey.runner
    seen = {part: survey.digests[parts == part] for part in (FIT, CALIBRATION)}
    # As fitting images, since `calibrate` does not replace them.
    seen[FIT] = np.concatenate([seen[FIT], *(o.digests(FIT, CALIBRATION) for o in assignment.own)])
    return Provenance(
        output=runner.output,
        outputs=runner.outputs,
        class_names=survey.class_names,
        looks=usual_looks(table.logits[:, 0]) if runner.output == LOGITS else [],
        views=[view.name for view in views],
        own_views={view.name: view.fingerprint(runner.frame.shape) for view in views if view.own},
        gates=table.provenance.gates,
        attacks={r.name: r.attack.settings() for r in recipes if r.side != RARE},
        fixed=[r.name for r in plan.attacks.recipes if r.success is None],
        protected=list(survey.protected),
        rare=list(assignment.rare),
        rare_attacks={r.name: r.attack.settings() for r in recipes if r.side == RARE},
        model=describe_model(survey.classifier, runner),
        seen={part: digests.tobytes().hex() for part, digests in seen.items()}
        | ({COPY: copy.seen} if copy else {}),
    )


@dataclass(frozen=True)
class _Work:
    assignment: Assignment
    plan: Plan
    folder: RunFolder
    workers: Workers
    show: bool

    def claim(self) -> None:
        """Tie the run folder to everything that its shards depend on."""
        survey, own, views = self.assignment.survey, self.assignment.own, self.plan.views
        data: list[NDArray[Any]] = [survey.rows, survey.digests, survey.thumbnails, survey.labels]
        data += [column for each in own for column in (each.survey.digests, each.success)]
        model, shape = describe_model(survey.classifier, survey.runner), survey.runner.frame.shape
        recipes = [
            (r.name, r.share, r.success, r.attack.identity()) for r in self.plan.attacks.recipes
        ]
        identity = {
            "scoreguard version": __version__,
            "model": survey.classifier.weights_digest() if self.folder.path else None,
            "model behaviour": np.nan_to_num(survey.runner.fingerprint),
            "preprocessing": structs.replace(model, name="", fingerprint=[]),
            "data": hashlib.sha256(b"".join(part.tobytes() for part in data)).hexdigest(),
            "split": hashlib.sha256(self.assignment.parts.tobytes()).hexdigest(),
            "seed": self.assignment.seed,
            "attacks": [self.plan.attacks.has_default, recipes, self.assignment.rare],
            "protected classes": survey.protected,
            "method": self.plan.method.name,
            "texture gate": [self.plan.trains_texture, self.plan.networks.digests],
            "false-alarm rate": self.plan.is_low_rate,
            "views": views
            if isinstance(views, int)
            else [(v.name, v.own and np.round(v.fingerprint(shape), 2)) for v in views],
        }
        self.folder.claim(identity)

    def recipes(self) -> list[Recipe]:
        """The wanted attacks, tuned to the model for each side."""
        if self.show and (self.plan.attacks.has_default or self.plan.attacks.recipes):
            notify("Tuning the attacks to the model.")
        sides = (COMMON, RARE) if self.assignment.rare else (None,)
        return [replace(r, side=side) for side in sides for r in named_apart(self._tuned(side))]

    def texture(self, name: str, surrogate: Classifier | None) -> Weights:
        def train() -> Weights:
            sample = self.assignment.gate_training(with_harmless=name == TEXTURE)
            seed, is_low = self.assignment.seed, self.plan.is_low_rate
            return training.train(sample, surrogate, seed, self.show, is_low)

        name = f"{name}-{surrogate.weights_digest()[:16]}" if surrogate else name
        return self.folder.trained(name, train)

    def table(self, recipes: Sequence[Recipe]) -> tuple[ScoreTable, Sequence[View]]:
        """The table and its views. Only some fitting images are scored under every candidate."""
        assignment, method, most = self.assignment, self.plan.method, self.plan.views
        # Remembered, so that a run can resume on another device.
        size = self.folder.remembered("shard-size", lambda: shard_size(assignment.survey.runner))
        shards = partial(assignment.shards, recipes, size=size)
        if not (isinstance(most, int) and most and method.views):
            views = () if isinstance(most, int) or not method.views else most
            return self._run("Attacking", shards([], invert=True), views), views
        channels = assignment.survey.runner.frame.channels
        candidates = list(map(View, method.candidates(channels, assignment.is_lopsided)))
        trial = assignment.trial()
        first = self._run("Trying views", shards(trial, invert=False), candidates)
        counted = replace(
            first,
            success=first.success | self.plan.as_in_paper,
            provenance=Provenance(
                views=[view.name for view in candidates],
                rare=list(assignment.rare),
                protected=list(assignment.survey.protected),
            ),
        )
        positions = self.folder.remembered(
            "views", lambda: method.choose_views(contested(counted), most, assignment.seed)
        )
        chosen = [candidates[position] for position in positions]
        rest = self._run("Attacking", shards(trial, invert=True), chosen)
        return ScoreTable.join([first.with_views(positions), rest]), chosen

    def _tuned(self, side: str | None) -> list[Recipe]:
        assignment, wanted = self.assignment, self.plan.attacks
        shrink = 1 if assignment.survey.runner.frame.is_small else 4
        part, is_lopsided = FIT if FIT in assignment.parts else TEST, assignment.is_lopsided
        sample = cache(lambda count: assignment.sample(part, count, side))
        usual = [min(max(len(assignment.survey) // 5, 96), 400) // shrink] * len(wanted.recipes)

        def default() -> list[Any]:
            found = mixture.default_mixture(sample(96 // shrink), assignment.seed, is_lopsided)
            return [(recipe.name, recipe.attack.settings(), recipe.share) for recipe in found]

        stored = self.folder.remembered(f"default-{side}", default) if wanted.has_default else []
        recipes = [Recipe(name, from_settings(settings), share) for name, settings, share in stored]
        for place, (recipe, count) in enumerate(
            zip(wanted.recipes, self.plan.tuning_counts or usual, strict=True)
        ):
            # Only the tuned settings are stored, so that the attack stays the user's own object.
            tune = partial(mixture.tuned_settings, recipe, sample(count), is_lopsided)
            changes = self.folder.remembered(f"attack-{place}-{side}", tune)
            recipes.append(replace(recipe, attack=replace(recipe.attack, **changes)))
        return recipes

    def _run(self, title: str, planned: Iterable[Shard], views: Sequence[View]) -> ScoreTable:
        own = {each.name: each for each in self.assignment.own}
        shards = [
            replace(shard, views=tuple(views), gates=self.plan.networks.digests)
            for shard in planned
        ]
        tables = {s.key: table for s in shards if (table := self.folder.shard(s.key)) is not None}
        missing = [shard for shard in shards if shard.key not in tables]
        work = ((s, own.get(s.name, self.assignment).survey.decoded[s.rows]) for s in missing)
        with progress(title, sum(shard.cost for shard in missing), show=self.show) as advance:
            for shard, table in self.workers(work, self.plan.networks):
                self.folder.store(shard.key, table)
                tables[shard.key] = table
                advance(shard.cost)
        return ScoreTable.join(
            [
                own[s.name].annotate(tables[s.key], s.rows) if s.name in own else tables[s.key]
                for s in shards
            ]
        )
