"""What many tests are built from. It doubles as a user's model file."""

import io
import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[1]
SHARED = Path(os.environ.get("SCOREGUARD_SHARED", ROOT.parent / "shared"))
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason=f"no CIFAR-10 models in {SHARED}")


@cache
def digits():
    """Images and labels that `network` was not trained on."""
    from scoreguard.pipeline import demo

    return tuple(part[demo.TRAINING_IMAGES :] for part in demo.digits())


@cache
def training_digits():
    from scoreguard.pipeline import demo

    return demo.digits()[0][: demo.TRAINING_IMAGES]


def network(seed=0):
    import copy

    return copy.deepcopy(_trained(seed))


@cache
def _trained(seed):
    from scoreguard.pipeline import demo

    return demo.train_network(*(part[: demo.TRAINING_IMAGES] for part in demo.digits()), seed)


def art_attack():
    import torch
    from art.attacks.evasion import BasicIterativeMethod
    from art.estimators.classification import PyTorchClassifier

    loss = torch.nn.CrossEntropyLoss()
    wrapped = PyTorchClassifier(network(), loss, (1, 16, 16), 10, clip_values=(0, 1))
    return BasicIterativeMethod(wrapped, eps=40 / 255, eps_step=0.04, max_iter=8, verbose=False)


def logits_of(model, images):
    import torch

    with torch.no_grad():
        return model(torch.as_tensor(images)).numpy()


def scores(count, seed=0, classes=10):
    """Clean logits with a clear winner, and attacked logits that are mostly near a tie."""
    rng = np.random.default_rng(seed)
    clean, attacked = rng.normal(size=(2, count, classes))
    clean[np.arange(count), rng.integers(classes, size=count)] += rng.normal(8, 2, count)
    first = rng.integers(classes, size=count)
    attacked[np.arange(count), first] += rng.normal(5, 1, count)
    attacked[np.arange(count), (first + 1) % classes] += rng.normal(4, 1, count)
    return clean, attacked


def write_pngs(folder, images, names=None):
    from scoreguard.images.decode import encode

    for name, image in zip(names or range(len(images)), images, strict=True):
        path = folder / (name if names else f"{name:04d}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(encode(image))
    return folder


def saved(picture, format="PNG", **options):
    buffer = io.BytesIO()
    picture.save(buffer, format, **options)
    return buffer.getvalue()


def sideways(orientation=6):
    from PIL import Image

    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def command(*arguments):
    return [sys.executable, "-m", "scoreguard", *map(str, arguments)]


def python(code, *arguments, **options):
    words = [sys.executable, "-c", code, *map(str, arguments)]
    done = subprocess.run(words, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def scenes(count, seed=0, side=32):
    """Unrelated grey pictures with the spectrum of photographs."""
    rng, waves = np.random.default_rng(seed), np.fft.fftfreq(2 * side)
    spectrum = np.fft.fft2(rng.normal(size=(count, 1, 2 * side, 2 * side)))
    fields = np.fft.ifft2(spectrum / (np.hypot(waves[:, None], waves) + 0.02) ** 1.3).real
    fields = fields[..., :side, :side] / fields.std()
    return (0.5 + 0.15 * fields).clip(0, 1).astype(np.float32)


def probes(image, count, seed=0):
    """Near-copies, as an attack that feels for the boundary sends them."""
    noise = np.random.default_rng(seed).normal(0, 1 / 255, (count, *image.shape))
    return (image + noise).clip(0, 1).astype(np.float32)
