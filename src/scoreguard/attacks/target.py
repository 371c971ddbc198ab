"""What an attack works with: the model under attack, and the state of a batch of images."""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from scoreguard.attacks.geometry import length
from scoreguard.models.runner import Runner

_PRIME = 2**31 - 1
_MULTIPLIER = 48271
_WINDOWS = 2**20


@dataclass
class Search:
    """Every field has one row per image, so that the driver can retire and add images freely."""

    originals: Tensor
    labels: Tensor
    goals: Tensor
    """The class to leave or, in a targeted attack, the complement `~t` of the class to reach.
    `Target` and the losses here take these, so an attack is written once for both."""
    best: Tensor
    queries: Tensor
    done: Tensor
    stream: Tensor
    """Each image's own random state, so that no result depends on its batch mates."""

    @staticmethod
    def begin(originals: Tensor, labels: Tensor, goals: Tensor, seed: int) -> Search:
        checksums = [zlib.crc32(image.tobytes(), seed % 2**32) for image in originals.cpu().numpy()]
        stream = torch.tensor(checksums, device=labels.device) % (_PRIME - 1) + 1
        originals, zeros = originals.to(labels.device), torch.zeros_like(labels)
        return Search(originals, labels, goals, originals, zeros, zeros.bool(), stream)

    @property
    def is_targeted(self) -> bool:
        return bool(self.goals[0] < 0)

    def finished(self, best: Tensor, queries: int) -> Self:
        """The search with every image done, after so many more model calls for each."""
        self.best, self.queries, self.done = (
            best,
            self.queries + queries,
            torch.ones_like(self.done),
        )
        return self

    def select(self, rows: Tensor) -> Self:
        return type(self)(**{name: value[rows] for name, value in vars(self).items()})

    def join(self, other: Self) -> Self:
        return type(self)(**{k: torch.cat([v, vars(other)[k]]) for k, v in vars(self).items()})


def margin(logits: Tensor, goals: Tensor) -> Tensor:
    """How far the best wrong class leads the label, or a target leads every other class."""
    return _lead(logits, goals, lambda others: others.amax(dim=1))


def log_odds(logits: Tensor, goals: Tensor) -> Tensor:
    """log((1 - p) / p) of the label, or its negative for a target. Its gradient points where the
    cross-entropy's does, but does not vanish when the model is sure."""
    # Scores as close together as cosines were never meant for a softmax at temperature one.
    spread = (logits.amax(dim=1) - logits.amin(dim=1)).detach()
    temperature = (spread / 10).where(spread < 0.5, 1).clamp_min(1e-30)
    return _lead(logits, goals, lambda z: (z / temperature[:, None]).logsumexp(dim=1) * temperature)


def _lead(logits: Tensor, goals: Tensor, pooled: Callable[[Tensor], Tensor]) -> Tensor:
    classes = goals.maximum(~goals)[:, None]
    lead = pooled(logits.scatter(1, classes, -torch.inf)) - logits.gather(1, classes)[:, 0]
    return lead.where(goals >= 0, -lead)


@dataclass(frozen=True)
class Target:
    runner: Runner
    donors: Sequence[Tensor] = ()
    """Images of different classes, for attacks that find no adversarial noise to start from."""

    def misled(
        self, logits: Tensor, goals: Tensor, confidence: float = 0, safety: float = 2
    ) -> Tensor:
        """Whether the goal is met by more than another batch size or kernel could undo."""
        high, low = logits.amax(dim=1), logits.amin(dim=1)
        # Two classes tie at the boundary, though the sums behind them are as large as ever.
        spread = (high - low).clamp_min(self.runner.usual_spread * (logits.shape[1] == 2))
        rounding = 2e-5 * spread + 4 * self.runner.precision * high.abs().maximum(low.abs())
        return margin(logits, goals) > confidence + safety * rounding

    def is_adversarial(self, images: Tensor, goals: Tensor, confidence: float = 0) -> Tensor:
        return self.misled(self.runner.logits(images), goals, confidence)

    def ascent(
        self, images: Tensor, goals: Tensor, *, rough: bool = False
    ) -> tuple[Tensor, Tensor]:
        """The logits, and the direction in which the cross-entropy rises fastest."""
        return self.runner.gradient(images, lambda logits: log_odds(logits, goals), rough=rough)

    def noise(self, search: Search, count: int = 1) -> Tensor:
        """Standard normal noise, `count` images of it for each image in turn.

        Each is a window on one long noise sequence: a copy, not a call to a generator per image.
        """
        starts, size = _advanced(search, count).flatten() % _WINDOWS, search.originals[0].numel()
        if starts.is_cpu:
            windows = torch.stack(
                [self._sequence[start : start + size] for start in starts.tolist()]
            )
        else:  # Reading the starts back would stall the device.
            windows = self._sequence[starts[:, None] + torch.arange(size, device=starts.device)]
        return windows.view(-1, *search.originals.shape[1:])

    def uniform(self, search: Search) -> Tensor:
        return (1 + torch.erf(self.noise(search) / 2**0.5)) / 2

    def draws(self, search: Search, count: int) -> Tensor:
        """`count` numbers in [0, 1) for each image."""
        return _advanced(search, count) % _WINDOWS / _WINDOWS

    @cached_property
    def _sequence(self) -> Tensor:
        channels, height, width = self.runner.frame.shape
        size = channels * height * width
        sequence = torch.randn(_WINDOWS + size, generator=torch.Generator().manual_seed(0))
        return sequence.to(self.runner.device)


def _advanced(search: Search, count: int) -> Tensor:
    states = []
    for _ in range(count):
        search.stream = search.stream * _MULTIPLIER % _PRIME
        states.append(search.stream)
    return torch.stack(states, dim=1)


def linear_distance(gap: Tensor, gradient: Tensor, dual_order: float = 2) -> Tensor:
    """How far a linear model would have to move to close `gap`: a first guess at the scale."""
    return gap.abs() / length(gradient, dual_order).clamp_min(1e-30)
