"""Rewrites of a private copy of a network that give the same scores in less time.

They are found by watching one forward pass, so they need no tracing and suit any architecture.
The caller compares the result with the original, and drops it if they disagree.
"""

import copy
import io
from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn

from scoreguard.models import torchscript

# A 3x3 convolution of a 2x2 map spends over half of its products on padding.
_DENSE_POSITIONS = 4


def private_copy(network: nn.Module) -> nn.Module:
    # Weight normalisation and pruning leave computed tensors on a module, which refuse copying.
    computed = {
        id(value): value.detach().clone()
        for module in network.modules()
        for value in vars(module).values()
        if isinstance(value, Tensor) and not value.is_leaf
    }
    return copy.deepcopy(network, computed)


def portable(network: Any) -> Any:
    """What pickles into `network`. Compiled programs travel to workers in their own formats."""
    is_compiled = isinstance(network, torch.export.ExportedProgram | torch.jit.ScriptModule)
    return _Compiled(network) if is_compiled else network


class _Compiled:
    def __init__(self, network: Any) -> None:
        self.network = network

    def __reduce__(self) -> tuple[Any, ...]:
        library: Any = torchscript if isinstance(self.network, nn.Module) else torch.export
        library.save(self.network, buffer := io.BytesIO())
        return library.load, (io.BytesIO(buffer.getvalue()),)


def accelerated(network: nn.Module, example: Tensor) -> nn.Module:
    """Fold batch norm into convolutions, make tiny convolutions dense, and go channels last."""
    network = private_copy(network)
    pairs, inputs = _watch(network, example)
    replacements: dict[nn.Module, nn.Module] = {}
    for convolution, norm in pairs:
        assert norm.running_mean is not None and norm.running_var is not None
        convolution.weight, convolution.bias = nn.utils.fuse_conv_bn_weights(
            convolution.weight, convolution.bias, norm.running_mean, norm.running_var,
            norm.eps, norm.weight, norm.bias,
        )  # fmt: skip
        replacements[norm] = nn.Identity()
    if example.device.type == "cpu":
        for convolution, shape in inputs.items():
            is_tiny = shape[1] * shape[2] <= _DENSE_POSITIONS and shape[0] <= 1024
            if is_tiny and convolution.groups == 1 and convolution.kernel_size == (3, 3):
                replacements[convolution] = _Dense(convolution, shape)
    for parent in list(network.modules()):
        for name, child in parent.named_children():
            if child in replacements:
                setattr(parent, name, replacements[child])
    network = network.requires_grad_(False).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    network.register_forward_pre_hook(_channels_last)
    return network


def map_values(network: nn.Module, example: Tensor) -> int:
    """How many values the convolutions read for one image, which a gradient has to keep."""
    return sum(shape.numel() for shape in _watch(network, example)[1].values())


def has_fast_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    if not hasattr(torch.cpu, "get_capabilities"):  # Before torch 2.11.
        return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def _channels_last(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0].contiguous(memory_format=torch.channels_last)


def _watch(
    network: nn.Module, example: Tensor
) -> tuple[list[tuple[nn.Conv2d, nn.BatchNorm2d]], dict[nn.Conv2d, torch.Size]]:
    """Which batch norm directly follows which convolution, and each convolution's input shape."""
    calls: Counter[nn.Module] = Counter()
    outputs: dict[nn.Conv2d, Tensor] = {}
    inputs: dict[nn.Conv2d, torch.Size] = {}
    pairs: list[tuple[nn.Conv2d, nn.BatchNorm2d]] = []

    def record(module: Any, given: tuple[Tensor], output: Tensor) -> None:
        calls[module] += 1
        if isinstance(module, nn.Conv2d):
            outputs[module], inputs[module] = output, given[0].shape[1:]
        elif module.running_mean is not None:
            pairs.extend((source, module) for source, made in outputs.items() if made is given[0])

    # Exact types only: a subclass may do anything in its forward.
    layers = [layer for layer in network.modules() if type(layer) in (nn.Conv2d, nn.BatchNorm2d)]
    hooks = [layer.register_forward_hook(record) for layer in layers]
    network(example)
    for hook in hooks:
        hook.remove()
    return (
        [
            (convolution, norm)
            for convolution, norm in pairs
            if calls[convolution] == calls[norm] == 1
        ],
        {convolution: shape for convolution, shape in inputs.items() if calls[convolution] == 1},
    )


class _Dense(nn.Module):
    """A convolution on one fixed, tiny input shape, as a single matrix product."""

    weight: Tensor
    bias: Tensor

    def __init__(self, convolution: nn.Conv2d, shape: torch.Size) -> None:
        super().__init__()
        channels, height, width = shape
        kernel = convolution.weight
        # Where each of the nine taps reads from, found by convolving one impulse per position.
        impulses = torch.eye(height * width, dtype=kernel.dtype).view(-1, 1, height, width)
        taps = torch.eye(9, dtype=kernel.dtype).view(9, 1, 3, 3)
        reads = convolution._conv_forward(impulses, taps, None)
        self.output_shape = (*reads.shape[2:], len(kernel))
        matrix = torch.einsum("ptq,oct->pcqo", reads.flatten(2), kernel.flatten(2))
        bias = kernel.new_zeros(len(kernel)) if convolution.bias is None else convolution.bias
        self.register_buffer("weight", matrix.reshape(height * width * channels, -1))
        self.register_buffer("bias", bias.repeat(reads[0, 0].numel()))

    def forward(self, maps: Tensor) -> Tensor:
        flat = torch.addmm(self.bias, maps.permute(0, 2, 3, 1).flatten(1), self.weight)
        return flat.view(-1, *self.output_shape).permute(0, 3, 1, 2)
