"""The one driver behind every attack: it batches, seeds, rounds and rechecks success."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor

from scoreguard.attacks.geometry import each, length
from scoreguard.attacks.sample import Sample
from scoreguard.attacks.target import Search, Target
from scoreguard.models.context import is_out_of_memory, neutral
from scoreguard.terminal import progress

# Asking a GPU which images have finished stalls it, so that is done only this often.
_STEPS_BETWEEN_GPU_CHECKS = 8


class Driven(Protocol):
    """What the driver needs of an `Attack`."""

    name: ClassVar[str]
    order: ClassVar[float]

    @property
    def seed(self) -> int: ...
    @property
    def budget(self) -> float: ...
    @property
    def batch_places(self) -> int: ...
    def require(self, sample: Sample) -> None: ...
    def start(self, target: Target, search: Search) -> Search: ...
    def step(self, target: Target, search: Any) -> None: ...
    def finish(self, target: Target, search: Search) -> Tensor: ...


@dataclass(frozen=True)
class AttackResult:
    """One row per image: tensors if the images came as a tensor, and NumPy arrays otherwise.

    >>> result = attacks.FGSM(epsilon=8 / 255)(model, images[:3])
    >>> result.images.shape, result.queries
    ((3, 1, 16, 16), array([2, 2, 2]))
    """

    images: Any
    """Float32 in [0, 1], shaped (images, channels, height, width)."""
    success: Any
    """The model was right about the original and, on a recheck, is wrong about this image. With
    targets, it names the target."""
    norm: Any
    """The distance from the original, in the attack's own norm."""
    queries: Any
    """Model evaluations spent on the image. One with its gradient counts once."""
    logits: Any


@neutral()
def attack_images(
    attack: Driven, model: Any, images: Any, labels: Any, targets: Any, show: bool
) -> AttackResult:
    sample = Sample.read(model, images, labels)
    sample = sample if targets is None else sample.aimed_at(targets)
    attack.require(sample)
    with progress(attack.name, len(sample.images), show=show) as advance:
        parts = vars(run(attack, sample, advance)).values()
    if isinstance(images, Tensor):
        return AttackResult(*(part.to(images.device) for part in parts))
    return AttackResult(*(part.numpy() for part in parts))


def run(
    attack: Driven, sample: Sample, advance: Callable[[int], Any] = lambda _: None
) -> AttackResult:
    """Attack a sample. The result holds tensors on the CPU."""
    runner, target, count = sample.runner, sample.target(), len(sample.images)
    result = AttackResult(
        images=sample.images.clone(),
        success=torch.zeros(count, dtype=torch.bool),
        norm=torch.zeros(count),
        queries=torch.zeros(count, dtype=torch.int64),
        logits=sample.logits.clone(),
    )
    # An image that is already misclassified is its own closest adversarial image.
    wanted = sample.correct if attack.budget == torch.inf else torch.ones_like(sample.correct)
    rows = wanted.nonzero()[:, 0]
    advance(count - len(rows))
    _search_all(attack, target, sample, deque(rows.tolist()), result, advance)

    def recheck(batch: slice) -> None:
        part = rows[batch]
        search = sample.search(part, attack.seed)
        search.best = result.images[part].to(runner.device)
        images = attack.finish(target, search)
        logits = runner.logits(images)
        norm = length(images - search.originals, attack.order)
        is_within = norm <= attack.budget * 1.001 + 1e-6
        success = target.misled(logits, search.goals, safety=1) & is_within
        result.images[part], result.logits[part] = images.cpu(), logits.cpu()
        result.norm[part], result.success[part] = norm.cpu(), success.cpu() & sample.correct[part]
        result.queries[part] += search.queries.cpu() + 1

    runner.in_batches(recheck, len(rows))
    return result


def _search_all(
    attack: Driven,
    target: Target,
    sample: Sample,
    waiting: deque[int],
    result: AttackResult,
    advance: Callable[[int], Any],
) -> None:
    """Keep one batch full: finished images leave it, and waiting images take their places."""
    runner = target.runner
    stride = 1 if runner.device.type == "cpu" else _STEPS_BETWEEN_GPU_CHECKS
    active: Search | None = None
    rows = torch.zeros(0, dtype=torch.int64)
    while waiting or len(rows):
        size = max(1, runner.batch_size // attack.batch_places)
        try:
            # Starting has a cost of its own, so newcomers are gathered until there are several.
            if waiting and len(rows) <= size * 3 // 4:
                room = min(size - len(rows), len(waiting))
                new = torch.tensor([waiting.popleft() for _ in range(room)])
                rows = torch.cat([rows, new])
                started = attack.start(target, sample.search(new, attack.seed))
                active = started if active is None else active.join(started)
            else:
                _advance(attack, target, active, stride)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error) or size == 1:
                raise
            # Images carry their own seeds, so starting them again changes no result.
            runner.batch_size = max(1, min(size, len(rows)) * attack.batch_places // 2)
            waiting.extendleft(reversed(rows.tolist()))
            active, rows = None, rows[:0]
            continue
        assert active is not None
        done = active.done.cpu()
        if done.any():
            result.images[rows[done]] = active.best[active.done].cpu()
            result.queries[rows[done]] = active.queries[active.done].cpu()
            advance(int(done.sum()))
            active, rows = active.select(~active.done), rows[~done]


def _advance(attack: Driven, target: Target, search: Any, steps: int) -> None:
    attack.step(target, search)
    for _ in range(steps - 1):
        # An image that finished between two checks keeps the result that it had then.
        done, best, queries = search.done, search.best, search.queries
        attack.step(target, search)
        search.best = best.where(each(done), search.best)
        search.queries = queries.where(done, search.queries)
        search.done = done | search.done
