"""The two kinds of attack: those with a fixed budget, and those that minimise their norm."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, ClassVar

import torch
from torch import Tensor

from scoreguard.attacks import driver
from scoreguard.attacks.geometry import LEVELS, each, round_within_ball, round_within_box, rounded
from scoreguard.attacks.sample import Sample
from scoreguard.attacks.target import Search, Target
from scoreguard.errors import InputError
from scoreguard.plugins import code_digest
from scoreguard.records import Scalars

COUNTS = ("steps", "rounds", "samples")
WHOLE = (*COUNTS, "rivals", "restarts", "side")


@dataclass(frozen=True, kw_only=True)
class Attack(ABC):
    """An attack's settings. Call it with a model and images to run it.

    A subclass writes `start`. The driver batches the images, rounds the results and rechecks them.
    One that hands `search.goals` to `target` serves targeted and untargeted runs alike.

    >>> class Darken(attacks.Attack):
    ...     def start(self, target, search):
    ...         return search.finished(0.9 * search.originals, queries=0)
    >>> Darken()(model, images[:3]).success
    array([False, False, False])
    """

    quantize: bool = True
    """Return 8-bit images, which stay adversarial when saved. Otherwise floating point."""
    seed: int = 0

    name: ClassVar[str]
    order: ClassVar[float] = 2
    """The norm that the attack bounds or minimises."""
    needs_gradients: ClassVar[bool] = True

    def __init_subclass__(cls) -> None:
        cls.name = vars(cls).get("name", cls.__name__)

    def __post_init__(self) -> None:
        for name in (*WHOLE, "epsilon", "relative_step", "step_size", "confidence", "area"):
            if (value := vars(self).get(name)) is None:
                continue
            if not isinstance(value, Real) and not hasattr(value, "item"):
                raise InputError(f"{self.name}: {name} must be a number, not {value!r}")
            if name in WHOLE and not isinstance(value, Integral):
                raise InputError(f"{self.name}: {name} must be a whole number, not {value}")
            if not (0 < value < math.inf or (name == "confidence" and value == 0)):
                raise InputError(f"{self.name}: {name} must be positive, not {value}")

    def __call__(
        self,
        model: Any,
        images: Any,
        labels: Any = None,
        *,
        targets: Any = None,
        progress: bool = True,
    ) -> driver.AttackResult:
        """Attack `images`. Without `labels`, the model's own predictions stand in.

        `targets` is the class that each image, or all, should be taken for.
        """
        return driver.attack_images(self, model, images, labels, targets, show=progress)

    def require(self, sample: Sample) -> None:  # noqa: B027
        """Refuse a model or images that it cannot attack, before any work."""

    def settings(self) -> Scalars:
        plain = {k: v.item() if getattr(v, "ndim", 1) == 0 else v for k, v in vars(self).items()}
        simple = {k: v for k, v in plain.items() if isinstance(v, str | int | float | None)}
        return {"attack": self.name, **simple}

    def identity(self) -> str:
        """Changes with the settings and with a user's code, so that no stale shard is resumed."""
        is_ours = type(self).__module__.startswith("scoreguard.")
        return f"{self.settings()} {'' if is_ours else code_digest(self)}"

    @property
    def budget(self) -> float:
        return math.inf

    @property
    def batch_places(self) -> int:
        """How many places in the model's batch each image takes."""
        return 1

    @abstractmethod
    def start(self, target: Target, search: Search) -> Search:
        """Begin on a batch. An attack whose images all take as long runs to the end here."""

    def step(self, target: Target, search: Any) -> None:
        """Advance every image once, and set `done` for those that have finished."""
        search.done = torch.ones_like(search.done)

    def finish(self, target: Target, search: Search) -> Tensor:
        """`search.best` as it is handed back: on the 8-bit grid, if `quantize` is set."""
        return within_budget(search, self.order, self.budget) if self.quantize else search.best


@dataclass(frozen=True, kw_only=True)
class FixedBudgetAttack(Attack):
    """Does what it can within a distance `epsilon` of each image, on the [0, 1] scale.

    >>> @dataclass(frozen=True, kw_only=True)
    ... class Noise(attacks.FixedBudgetAttack):
    ...     order = float("inf")
    ...
    ...     def start(self, target, search):
    ...         return search.finished(search.originals + target.noise(search), queries=0)
    >>> round(255 * float(Noise(epsilon=4 / 255)(model, images[:3]).norm.max()))
    4
    """

    epsilon: float

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.order == math.inf and self.epsilon > 1:
            raise InputError(
                f"{self.name}: epsilon is on the [0, 1] scale; did you mean {self.epsilon:g}/255?"
            )
        if self.quantize and self.epsilon * LEVELS < 0.999:
            raise InputError(
                f"{self.name}: an 8-bit image cannot change by less than 1/255, and epsilon is "
                f"{self.epsilon:g}; raise it, or set quantize=False"
            )

    @property
    def budget(self) -> float:
        return self.epsilon


@dataclass(frozen=True, kw_only=True)
class MinimisingAttack(Attack):
    """Looks for the closest adversarial image in L2. Where it fails, the original comes back."""

    def finish(self, target: Target, search: Search) -> Tensor:
        return stretched(target, search, 0, quantize=True) if self.quantize else search.best


def within_budget(search: Search, order: float, budget: float) -> Tensor:
    if budget == math.inf or order not in (2, math.inf):
        return rounded(search.best)
    rounding = round_within_box if order == math.inf else round_within_ball
    return rounding(search.best, search.originals, budget)


def stretched(target: Target, search: Search, confidence: float, quantize: bool) -> Tensor:
    """Rounding undoes most minimal perturbations, so stretch each until it just survives."""
    change = search.best - search.originals
    best = search.originals.clone()
    low = torch.full_like(search.goals, 0.9 if quantize else 0.99, dtype=torch.float32)
    high = torch.full_like(low, torch.inf)
    stretch = torch.ones_like(low)
    rows = change.flatten(1).any(dim=1).nonzero()[:, 0]
    for attempt in range(16):
        if not len(rows):
            break
        trial = search.originals[rows] + each(stretch[rows]) * change[rows]
        trial = rounded(trial) if quantize else trial.clamp(0, 1)
        works = target.is_adversarial(trial, search.goals[rows], confidence)
        search.queries[rows] += 1
        best[rows[works]] = trial[works]
        high[rows[works]], low[rows[~works]] = stretch[rows[works]], stretch[rows[~works]]
        stretch = torch.where(
            high.isinf(), low * (1 + 0.02 * 2 ** min(attempt, 6)), (low + high) / 2
        )
        rows = rows[high[rows] > 1.015 * low[rows]]
    return best
