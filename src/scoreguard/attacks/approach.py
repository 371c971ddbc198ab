"""How far the decision boundary is, for the minimising attacks that have gradients."""

import math
from functools import partial

import torch
from torch import Tensor

from scoreguard.attacks.geometry import length, unit
from scoreguard.attacks.target import Search, Target, linear_distance, margin

_STRIDE, _STRIDE_GROWTH, _MOST_STRIDES = 0.003, 1.2, 16
"""The first stride is a change per pixel, over which a network is still about linear."""


def approach(
    target: Target, search: Search, confidence: float, gap: Tensor, gradient: Tensor
) -> tuple[Tensor, Tensor]:
    """Where to start, and how far the boundary is from the original.

    Scores are nearly flat where a model is sure, above all after label smoothing, and a linear
    estimate from there is many times too long. Such images first walk up the gradient.
    """
    images, distance = search.originals.clone(), linear_distance(gap, gradient)
    stride = _STRIDE * math.sqrt(images[0].numel())
    going = (distance > 2 * stride) & (length(gradient) > 0)
    rows = torch.arange(len(images), device=images.device)
    for _ in range(_MOST_STRIDES):
        rows, gap, gradient = rows[going], gap[going], gradient[going]
        if not len(rows):
            break
        originals, loss = search.originals[rows], partial(margin, goals=search.goals[rows])
        before = length(images[rows] - originals)
        images[rows] = (images[rows] + stride * unit(gradient)).clamp(0, 1)
        logits, gradient = target.runner.gradient(images[rows], loss, rough=True)
        search.queries[rows] += 1
        after, left = length(images[rows] - originals), confidence - loss(logits)
        ahead, crossed = linear_distance(left, gradient), left <= 0
        distance[rows] = before.lerp(after, gap / (gap - left)).where(crossed, after + ahead)
        gap, stride = left, stride * _STRIDE_GROWTH
        going = ~crossed & (ahead > stride)
    return images, distance
