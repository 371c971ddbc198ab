"""Training a network in few steps.

Filters take Muon's orthogonalised steps (Jordan et al., 2024), and everything else Adam's.
"""

import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from scoreguard.models.fast import has_fast_bfloat16

Weights = Mapping[str, NDArray[Any]]
_MOMENTUM = 0.85


class Trainer:
    """`rate` is Adam's. Both rates rise over `warm_up` steps, and fall to zero at `steps`.

    Without an `angle`, the network is untrained and has batch norm after each convolution. With
    one it is trained already, and each step turns its filters and matrices by that much.
    """

    def __init__(
        self,
        network: nn.Module,
        device: torch.device,
        steps: int,
        rate: float,
        warm_up: int,
        angle: float | None = None,
        layout: torch.memory_format = torch.channels_last,
    ) -> None:
        self.network = network.to(device, memory_format=layout)  # type: ignore[call-overload]
        self.device, self.layout, self.is_rough = device, layout, has_fast_bfloat16(device)
        self.steps, self.rate, self.warm_up = steps, rate, warm_up
        # Random steps add up as their root, so filters turn as far in a short run as in a long.
        self.angle = angle or min(1.6 / steps**0.5, 0.08)
        turned = (2, 4) if angle else (4,)
        weights = [p for p in self.network.parameters() if p.is_floating_point()]
        self.filters = [p for p in weights if p.ndim in turned]
        self.lengths = [float(p.norm()) if angle else _rank(p) ** 0.5 for p in self.filters]
        self.momenta = [torch.zeros_like(p) for p in self.filters]
        others = [{"params": [p]} for p in weights if p.ndim not in turned]
        self.adam = torch.optim.Adam(others or [{"params": []}], fused=True)

    def precision(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.is_rough)

    def step(
        self,
        number: int,
        batch: Tensor,
        targets: Tensor,
        loss: Callable[[Tensor, Tensor], Tensor],
        forward: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        """`forward` calls the network, where it does not take the batch as it is."""
        inputs = batch.to(self.device, memory_format=self.layout)
        pace = min((number + 1) / self.warm_up, 1) * (1 - number / self.steps)
        self.network.zero_grad()
        with torch.enable_grad():
            with self.precision():
                logits = (forward or self.network)(inputs)
            loss(logits.float(), targets.to(self.device)).backward()
        for group in self.adam.param_groups:
            # A wide layer adds up the steps of all its inputs, so each must be smaller.
            width = max((math.prod(p.shape[1:]) for p in group["params"]), default=1)
            group["lr"] = pace * self.rate * min(1, 256 / width)
        self.adam.step()
        with torch.no_grad():
            for weight, length, momentum in zip(
                self.filters, self.lengths, self.momenta, strict=True
            ):
                if weight.grad is None or not length:
                    continue
                momentum.mul_(_MOMENTUM).add_(weight.grad)
                move = self._orthogonalised((weight.grad + _MOMENTUM * momentum).flatten(1))
                # A norm layer ignores a filter's length, so fix it and let the rate be an angle.
                weight.mul_(length / weight.norm())
                scale = length / _rank(weight) ** 0.5
                weight.sub_(move.view(weight.shape), alpha=pace * self.angle * scale)

    def _orthogonalised(self, matrix: Tensor) -> Tensor:
        """Singular values brought near one by Newton-Schulz steps, with Jordan's coefficients."""
        if len(matrix) > matrix.shape[1]:
            return self._orthogonalised(matrix.T).T.contiguous()
        matrix = matrix / (matrix.norm() + 1e-12)
        matrix = matrix.bfloat16() if self.is_rough else matrix
        for _ in range(3):
            gram = matrix @ matrix.T
            matrix = matrix.addmm(
                gram.addmm(gram, gram, beta=-4.775, alpha=2.0315), matrix, beta=3.4445
            )
        return matrix.float()

    def state(self) -> list[Any]:
        return [self.network.state_dict(), self.adam.state_dict(), self.momenta]

    def restore(self, weights: dict[str, Tensor], adam: Any, momenta: list[Tensor]) -> None:
        self.network.load_state_dict(weights)
        self.adam.load_state_dict(adam)
        self.momenta = momenta


def _rank(weight: Tensor) -> int:
    return min(weight.flatten(1).shape)
