"""Halving a network's width, and doubling it again without changing what it computes.

A half-width network takes about a quarter of the work. The doubling is Net2WiderNet, from Chen,
Goodfellow and Shlens, "Net2Net", 2016.
"""

import torch
from torch import Tensor, nn


def halved(network: nn.Module) -> nn.Module:
    """`network`, untrained, with half of every channel count but the colours and the classes."""
    weighted = [layer for layer in network.modules() if isinstance(layer, nn.Conv2d | nn.Linear)]
    for layer in weighted:
        outputs, inputs, *kernel = layer.weight.shape
        outputs //= 1 if layer is weighted[-1] else 2
        inputs //= 1 if layer is weighted[0] else 2
        layer.weight = nn.Parameter(torch.empty(outputs, inputs, *kernel))
        if layer.bias is not None:
            layer.bias = nn.Parameter(torch.empty(outputs))
        layer.reset_parameters()
    for name, norm in list(network.named_modules()):
        if isinstance(norm, nn.BatchNorm2d):
            network.set_submodule(name, nn.BatchNorm2d(norm.num_features // 2, norm.eps))
    return network


def grown(narrow: nn.Module, wide: nn.Module) -> nn.Module:
    """`wide`, with weights that give the scores of `narrow`, its halved twin."""
    shapes = {key: value.shape for key, value in wide.state_dict().items()}
    state = narrow.state_dict()
    wide.load_state_dict({key: _doubled(state[key].cpu(), shapes[key]) for key in shapes})
    return wide


def _doubled(values: Tensor, shape: torch.Size) -> Tensor:
    # Twins sit side by side, so concatenated and added maps need no care.
    if values.shape[:1] != shape[:1]:
        values = values.repeat_interleave(2, dim=0)
    if values.shape != shape:
        # Uneven shares of a weight give twins different gradients, so that they grow apart.
        uneven = 0.3 * values.std() * torch.randn(values.shape)
        values = torch.stack([values + uneven, values - uneven], dim=2).flatten(1, 2) / 2
    return values
