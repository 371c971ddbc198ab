"""CIFAR-10 (Krizhevsky, 2009), downloaded once and checked against its published checksum."""

import os
import sys
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path

from scoreguard.errors import InputError, describe
from scoreguard.images.arrays import from_sequence
from scoreguard.images.image_set import ImageSet


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "scoreguard"


def cifar10(*, train: bool = False) -> ImageSet:
    from torchvision.datasets import CIFAR10

    try:
        with redirect_stdout(sys.stderr):
            dataset = CIFAR10(cache_folder(), train=train, download=True)
    except (OSError, RuntimeError) as error:
        raise InputError(
            f"could not download CIFAR-10 into {cache_folder()} ({describe(error)}); "
            "name a local copy instead"
        ) from error
    return replace(from_sequence(dataset), split="train" if train else "test")
