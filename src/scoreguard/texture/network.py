"""A small network that tells a perturbation's texture from a photograph's, and from noise.

What it computes from its weights is part of the detector format.
"""

from itertools import pairwise

import torch
from torch import Tensor, nn

from scoreguard.models.trainer import Weights
from scoreguard.views.library import blur

_WIDTHS, _STRIDES = (24, 32, 48, 48), (1, 2, 2, 1)


class TextureNetwork(nn.Module):
    """From images in [0, 1], shaped (N, C, H, W) at any size, to the log-odds of a perturbation."""

    def __init__(self, channels: int, norm: type[nn.Module] = nn.Identity) -> None:
        super().__init__()
        widths = pairwise((channels + (channels > 1), *_WIDTHS))
        self.layers = nn.ModuleList(
            nn.Conv2d(*pair, 3, stride, 1) for pair, stride in zip(widths, _STRIDES, strict=True)
        )
        self.norms = nn.ModuleList(map(norm, _WIDTHS))
        self.head = nn.Linear(_WIDTHS[-1], 1)

    @staticmethod
    def of(weights: Weights, channels: int, device: torch.device) -> TextureNetwork:
        with torch.device("meta"):
            network = TextureNetwork(channels)
        # Flattened, since even a size-1 axis's stride can select a kernel that rounds otherwise.
        tensors = {k: torch.tensor(v.ravel()).float().view(v.shape) for k, v in weights.items()}
        network.load_state_dict(tensors, assign=True)
        return network.eval().requires_grad_(False).to(device)

    def forward(self, images: Tensor) -> Tensor:
        with torch.autocast(images.device.type, enabled=False):  # It would round the detail away.
            maps = _detail(images.contiguous(memory_format=torch.channels_last))
        for layer, norm in zip(self.layers, self.norms, strict=True):
            maps = norm(layer(maps)).relu_()
        return 4 * self.head(maps.mean(dim=(2, 3)))[:, 0]

    def weights(self) -> Weights:
        """What `of` takes, from a network that was trained with batch norm."""
        folded = map(nn.utils.fuse_conv_bn_eval, self.eval().layers, self.norms, strict=True)  # type: ignore[arg-type]
        plain = nn.ModuleDict({"layers": nn.ModuleList(folded), "head": self.head})
        return {name: tensor.contiguous().numpy() for name, tensor in plain.state_dict().items()}


def _detail(images: Tensor) -> Tensor:
    """The fine detail in brightness and in colour, squashed so that edges do not drown it."""
    detail = images - blur(images, 5)
    if images.shape[1] == 1:
        return (16 * detail).tanh()
    brightness = detail.mean(dim=1, keepdim=True)
    return torch.cat([16 * brightness, 64 * (detail - brightness)], dim=1).tanh()
