"""Per-image norms, and rounding to 8 bits without leaving a budget."""

import torch
from torch import Tensor

LEVELS = 255


def each(values: Tensor) -> Tensor:
    """One value per image, shaped to broadcast over its pixels."""
    return values.view(-1, 1, 1, 1)


def length(vectors: Tensor, order: float = 2) -> Tensor:
    if order == 2:
        return torch.linalg.vector_norm(vectors.flatten(1), dim=1)
    sizes = vectors.abs().flatten(1)
    if order == torch.inf:
        return sizes.amax(dim=1)
    return (sizes if order == 1 else (sizes > 1e-6).to(sizes)).sum(dim=1)


def unit(vectors: Tensor, order: float = 2) -> Tensor:
    """Length one, or zero where there is no direction."""
    # Scaled first, since the squares of a tiny gradient underflow.
    vectors = vectors / each(length(vectors, torch.inf).clamp_min(1e-37))
    return vectors / each(length(vectors, order).clamp_min(1))


def box(originals: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """The darkest and the brightest images within `epsilon` of each pixel."""
    return (originals - epsilon).clamp_(0, 1), (originals + epsilon).clamp_(0, 1)


def squares(places: Tensor, side: Tensor, height: int, width: int) -> Tensor:
    """A mask for each image, of a square of its `side`. `places` holds two shares in [0, 1)."""

    def span(share: Tensor, size: int) -> Tensor:
        offsets = (
            torch.arange(size, device=side.device) - (share * (size - side + 1)).floor()[:, None]
        )
        return (offsets >= 0) & (offsets < side[:, None])

    return span(places[:, 0], height)[:, None, :, None] & span(places[:, 1], width)[:, None, None]


def rounded(images: Tensor) -> Tensor:
    return _scaled((images.clamp(0, 1) * LEVELS).round())


def _scaled(levels: Tensor) -> Tensor:
    """CUDA divides by a plain number through its reciprocal, one bit off what a decoder gives."""
    return levels / levels.new_full((), LEVELS)


def round_within_box(images: Tensor, originals: Tensor, epsilon: float) -> Tensor:
    """The nearest 8-bit images with no pixel further than `epsilon` from the original."""
    low = ((originals - epsilon) * LEVELS - 1e-3).ceil()
    high = ((originals + epsilon) * LEVELS + 1e-3).floor()
    return _scaled((images * LEVELS).round().clamp(low, high).clamp(0, LEVELS))


def round_within_ball(images: Tensor, originals: Tensor, radius: Tensor | float) -> Tensor:
    """8-bit images that go as far towards `images` as an L2 `radius` allows.

    Plain rounding overshoots the radius, or erases a perturbation that is under half a level
    everywhere. Stretching before rounding spends the radius on the pixels that matter most.
    """
    change = images - originals
    low = torch.zeros_like(length(change))
    high = (2 / LEVELS / length(change, torch.inf).clamp_min(1e-12)).clamp_min(1) * 2
    for _ in range(12):
        middle = (low + high) / 2
        fits = length(rounded(originals + each(middle) * change) - originals) <= radius
        low, high = middle.where(fits, low), high.where(fits, middle)
    return rounded(originals + each(low) * change)
