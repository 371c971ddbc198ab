"""The two kinds of attack: those with a fixed budget, and those that minimise their norm."""

import math
from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass
from numbers import Integral
from typing import Any, ClassVar

import torch
from torch import Tensor

from scoreguard.attacks import driver
from scoreguard.attacks.geometry import LEVELS, each, round_within_ball, round_within_box, rounded
from scoreguard.attacks.target import Search, Target
from scoreguard.errors import InputError


@dataclass(frozen=True, kw_only=True)
class Attack(ABC):
    """An untargeted attack's settings. Call it with a model and images to run it."""

    quantize: bool = True
    """Return 8-bit images, which stay adversarial when saved. Otherwise floating point."""
    seed: int = 0

    name: ClassVar[str]
    order: ClassVar[float] = 2
    """The norm that the attack bounds or minimises."""
    needs_gradients: ClassVar[bool] = True

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name in ("quantize", "seed", "random_start") or value is None:
                continue
            if name in ("steps", "rounds", "samples") and not isinstance(value, Integral):
                raise InputError(f"{self.name}: {name} must be a whole number, not {value}")
            if not (0 < value < math.inf or (name == "confidence" and value == 0)):
                raise InputError(f"{self.name}: {name} must be positive, not {value}")

    def __call__(
        self, model: Any, images: Any, labels: Any = None, *, progress: bool = True
    ) -> driver.AttackResult:
        """Attack `images`. Without `labels`, the model's own predictions stand in."""
        return driver.attack_images(self, model, images, labels, show=progress)

    def settings(self) -> dict[str, Any]:
        plain = {k: v.item() if hasattr(v, "item") else v for k, v in asdict(self).items()}
        return {"attack": self.name, **plain}

    @property
    def budget(self) -> float:
        return math.inf

    @abstractmethod
    def start(self, target: Target, search: Search) -> Search:
        """Begin on a batch. An attack whose images all take as long runs to the end here."""

    def step(self, target: Target, search: Any) -> None:
        """Advance every image once, and set `done` for those that have finished."""
        search.done = torch.ones_like(search.done)

    def finish(self, target: Target, search: Search) -> Tensor:
        """`search.best` as it is handed back: on the 8-bit grid, if `quantize` is set."""
        return search.best


@dataclass(frozen=True, kw_only=True)
class FixedBudgetAttack(Attack):
    """Does what it can within a distance `epsilon` of each image, on the [0, 1] scale."""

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

    def finish(self, target: Target, search: Search) -> Tensor:
        if not self.quantize:
            return search.best
        if self.order == math.inf:
            return round_within_box(search.best, search.originals, self.epsilon)
        return round_within_ball(search.best, search.originals, self.epsilon)


@dataclass(frozen=True, kw_only=True)
class MinimisingAttack(Attack):
    """Looks for the closest adversarial image in L2. Where it fails, the original comes back."""

    def required_margin(self) -> float:
        return 0.0

    def finish(self, target: Target, search: Search) -> Tensor:
        return self.stretched(target, search) if self.quantize else search.best

    def stretched(self, target: Target, search: Search) -> Tensor:
        """Rounding undoes most minimal perturbations, so stretch each until it just survives."""
        change = search.best - search.originals
        best = search.originals.clone()
        low = torch.full_like(search.labels, 0.9 if self.quantize else 0.99, dtype=torch.float32)
        high = torch.full_like(low, torch.inf)
        stretch = torch.ones_like(low)
        rows = change.flatten(1).any(dim=1).nonzero()[:, 0]
        for attempt in range(16):
            if not len(rows):
                break
            trial = search.originals[rows] + each(stretch[rows]) * change[rows]
            trial = rounded(trial) if self.quantize else trial.clamp(0, 1)
            works = target.is_adversarial(trial, search.labels[rows], self.required_margin())
            search.queries[rows] += 1
            best[rows[works]] = trial[works]
            high[rows[works]], low[rows[~works]] = stretch[rows[works]], stretch[rows[~works]]
            stretch = torch.where(
                high.isinf(), low * (1 + 0.02 * 2 ** min(attempt, 6)), (low + high) / 2
            )
            rows = rows[high[rows] > 1.015 * low[rows]]
        return best
