"""TorchScript files. PyTorch still runs them, but has made its reader and writer private.

The imports are late, so that a PyTorch without them fails for these models alone.
"""

import io
import zipfile
from pathlib import Path

from torch import nn


def is_torchscript(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return any(member.endswith("/constants.pkl") for member in archive.namelist())


def load(file: Path | io.BytesIO) -> nn.Module:
    from torch.jit import _serialization

    return _serialization.load(file, map_location="cpu")


def save(network: nn.Module, file: io.BytesIO) -> None:
    from torch.jit import _serialization

    _serialization.save(network, file)
