"""Training a convolutional network with batch norm in few steps.

Convolutions take Muon's orthogonalised steps (Jordan et al., 2024), and everything else Adam's.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from scoreguard.models.fast import has_fast_bfloat16

_MOMENTUM = 0.85


class Trainer:
    """`rate` is Adam's. Both rates rise over `warm_up` steps, and fall to zero at `steps`."""

    def __init__(
        self, untrained: nn.Module, device: torch.device, steps: int, rate: float, warm_up: int
    ) -> None:
        self.network = untrained.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.device, self.is_rough = device, has_fast_bfloat16(device)
        self.steps, self.rate, self.warm_up = steps, rate, warm_up
        # Random steps add up as their root, so filters turn as far in a short run as in a long.
        self.angle = min(1.6 / steps**0.5, 0.08)
        self.filters = [p for p in self.network.parameters() if p.ndim == 4]
        self.momenta = [torch.zeros_like(p) for p in self.filters]
        others = [p for p in self.network.parameters() if p.ndim != 4]
        self.adam = torch.optim.Adam([{"params": [p]} for p in others], fused=True)

    def step(
        self, number: int, batch: Tensor, targets: Tensor, loss: Callable[[Tensor, Tensor], Tensor]
    ) -> None:
        inputs = batch.to(self.device, memory_format=torch.channels_last)
        pace = min((number + 1) / self.warm_up, 1) * (1 - number / self.steps)
        self.network.zero_grad()
        with torch.enable_grad():
            with torch.autocast(self.device.type, torch.bfloat16, enabled=self.is_rough):
                logits = self.network(inputs)
            loss(logits.float(), targets.to(self.device)).backward()
        for group in self.adam.param_groups:
            # A wide layer adds up the steps of all its inputs, so each must be smaller.
            group["lr"] = pace * self.rate * min(1, 256 / group["params"][0][0].numel())
        self.adam.step()
        with torch.no_grad():
            for weight, momentum in zip(self.filters, self.momenta, strict=True):
                momentum.mul_(_MOMENTUM).add_(weight.grad)
                move = self._orthogonalised((weight.grad + _MOMENTUM * momentum).flatten(1))
                # Batch norm ignores a filter's length, so fix it and let the rate be an angle.
                weight.mul_(min(move.shape) ** 0.5 / weight.norm())
                weight.sub_(move.view(weight.shape), alpha=pace * self.angle)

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
