"""From whatever a model returns to logits."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from scoreguard.errors import ModelError
from scoreguard.scores.kinds import PERCENTAGES, kind_of, to_logits

_SCORE_KEYS = ("logits", "scores", "probabilities", "probs", "predictions", "output", "out")


def unwrap(output: Any, count: int) -> Tensor:
    """The (count, classes) scores inside a tensor, array, tuple, dictionary or output object."""
    if hasattr(output, "logits"):
        output = output.logits
    if isinstance(output, Mapping):
        key = next((key for key in _SCORE_KEYS if key in output), None)
        output = _only_candidate(output, count) if key is None else output[key]
    elif isinstance(output, tuple | list) and not _is_plain_rows(output):
        output = _only_candidate({f"item {i}": item for i, item in enumerate(output)}, count)
    scores = output if isinstance(output, Tensor) else torch.from_numpy(np.array(output))
    if not _could_be_scores(scores, count):
        raise ModelError(
            f"for {count} images the model returned {scores.dtype} shaped {tuple(scores.shape)}, "
            "not one row of class scores for each"
        )
    # A final squeeze takes the axis of a batch of one with it.
    return scores.reshape(count, -1).float()


def _is_plain_rows(items: Any) -> bool:
    return all(
        isinstance(item, list | float) or getattr(item, "ndim", 1) == 0 for item in items
    ) and not any(
        hasattr(row[0], "shape") and row[0].ndim for row in items if isinstance(row, list) and row
    )


def _could_be_scores(value: Any, count: int) -> bool:
    shape = tuple(getattr(value, "shape", ()))
    shape = (1, *shape) if len(shape) < 2 and hasattr(value, "shape") and count == 1 else shape
    is_row_each = shape[:1] == (count,) and sum(side > 1 for side in shape[1:]) <= 1
    return is_row_each and "float" in str(value.dtype)


def _only_candidate(parts: Mapping[Any, Any], count: int) -> Any:
    candidates = {name: part for name, part in parts.items() if _could_be_scores(part, count)}
    if len(candidates) == 1:
        return next(iter(candidates.values()))
    shapes = ", ".join(
        f"{name} {tuple(getattr(part, 'shape', ()))}" for name, part in parts.items()
    )
    raise ModelError(
        f"the model's output is ambiguous ({shapes}); wrap the model so that it returns the "
        "class scores alone, or a dictionary with the key 'logits'"
    )


class Unsquashed(torch.nn.Module):
    """The logits that go into a model's final softmax or sigmoid.

    Probabilities round to exactly 0 and 1, where they have no gradient left for an attack.
    """

    def __init__(self, squashed: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.squashed = squashed

    def forward(self, images: Tensor) -> Tensor:
        with _LastSquash() as watcher:
            probabilities = self.squashed(images)
        if watcher.logits is None or watcher.logits.numel() != probabilities.numel():
            return to_logits(probabilities, "probabilities")
        return to_logits(watcher.logits.reshape(probabilities.shape).float(), "logits")


class _LastSquash(TorchFunctionMode):
    logits: Tensor | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if args and getattr(func, "__name__", "").split(".")[0] in ("softmax", "sigmoid"):
            self.logits = args[0]
        return func(*args, **(kwargs or {}))


def output_kind(scores: Tensor) -> str:
    """What the rows are. Scores that fill [0, 1] without adding up to one are refused."""
    kind, finite = kind_of(scores.cpu().numpy()), scores[scores.isfinite()]
    # Logits with an offset can add up to 100, and percentages still work when read as logits.
    kind = "logits" if kind == PERCENTAGES else kind
    low, high = float(finite.min()), float(finite.max())
    # Cosine similarities may lie in [0, 1] too, but in a narrow band.
    if kind == "logits" and low >= 0 and high <= 1 and (low < 0.02 * high or high - low > 0.5):
        raise multi_label_error()
    return kind


def multi_label_error() -> ModelError:
    return ModelError(
        "the model's outputs are independent sigmoids (multi-label), and scoreguard guards one "
        "decision; wrap the model so that it returns one of them, and fit a detector for each"
    )


def ends_in_sigmoids(model: Callable[[Tensor], Tensor], images: Tensor) -> bool:
    with _LastSquash() as watcher:
        scores = model(images)
    return (
        watcher.logits is not None
        and watcher.logits.numel() == scores.numel()
        and torch.allclose(watcher.logits.sigmoid().reshape(scores.shape).to(scores), scores)
    )
