"""The models and images that the benchmarks share, and where their results go."""

import json
import os
import platform
import sys
import time
from pathlib import Path

import torch

from scoreguard import Classifier
from scoreguard.data.sources import open_images

SHARED = Path(os.environ.get("SCOREGUARD_SHARED", Path(__file__).parents[2] / "shared"))
WORK = Path(__file__).with_name("work")
TIMM = "timm:resnet18.a1_in1k"

# Defaults were chosen on CIFAR-10 test images 6,900 and up, which no benchmark reads.
FITTING, HELD_OUT = range(2000), range(2000, 4000)

sys.dont_write_bytecode = True
sys.path.append(str(SHARED / "models"))


def model_name(name):
    return TIMM if name == "imagenet" else f"{SHARED}/models/cifar.py:{name}"


def module(name):
    """The model as its user would run it: a frozen module on images in [0, 1]."""
    import cifar

    if name != "imagenet":
        return getattr(cifar, name)().requires_grad_(False)
    loaded = Classifier(TIMM).loaded
    normalise = cifar.Normalize(list(loaded.mean), list(loaded.std))
    return torch.nn.Sequential(normalise, loaded.network).eval().requires_grad_(False)


def image_set(name, rows=None):
    images = open_images(SHARED / "data" / ("imagenet-1000" if name == "imagenet" else "cifar10"))
    return images if rows is None else images.subset(rows)


def tensors(name, rows):
    images = image_set(name)
    frame = Classifier(model_name(name)).runner_for(images).frame
    batch = images.read(rows, frame)
    return torch.from_numpy(batch.pixels), torch.tensor(batch.labels)


def timed(work):
    start = time.perf_counter()
    result = work()
    return result, time.perf_counter() - start


def record(name, results):
    WORK.mkdir(exist_ok=True)
    machine = {"cores": os.cpu_count(), "machine": platform.machine(), "torch": torch.__version__}
    (WORK / f"{name}.json").write_text(json.dumps({**machine, "results": results}, indent=1))
