"""The models and images that the benchmarks share, and where their results go."""

import functools
import io
import os
import platform
import subprocess
import sys
import tarfile
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import animals
import numpy as np
import pyarrow.parquet as pq
import torch

from scoreguard import Classifier, Detector, Guard, load
from scoreguard.detection.svm import Tuning
from scoreguard.images.decode import Frame
from scoreguard.images.sources import open_images
from scoreguard.records import to_text
from scoreguard.scores.table import ScoreTable

SHARED = Path(os.environ.get("SCOREGUARD_SHARED", Path(__file__).parents[2] / "shared"))
ROOT = Path(__file__).parents[1]
WORK = ROOT / "benchmarks" / ("work/gpu" if torch.cuda.is_available() else "work")
RELEASE = "b50d0b5"
TIMM = "timm:resnet18.a1_in1k"
VIT = "timm:vit_tiny_patch16_224.augreg_in21k_ft_in1k"
"""No default was chosen on it."""
ANIMALS = Path(__file__).with_name("animals.py")
PHOTO_MODELS = {"imagenet": TIMM, "animals": f"{ANIMALS}:mobilenet", "vit": VIT}
CIFAR_MODELS = ("resnet20", "resnet56", "resnet18")

# Defaults were chosen on CIFAR-10 test images 6,900 and up, which no benchmark reads.
FITTING, HELD_OUT = range(2000), range(2000, 4000)
NIPS_FITTING, NIPS_HELD_OUT = range(500), range(500, 1000)
HARDENING_STEPS = {"resnet20": 7812, "resnet18": 1500, "animals": 312}
"""The default, or what two cores do within 45 minutes."""

sys.dont_write_bytecode = True
sys.path.append(str(SHARED / "models"))


def model_name(name):
    return PHOTO_MODELS.get(name, f"{SHARED}/models/cifar.py:{name}")


def module(name):
    """The model as its user would run it: a frozen module on images in [0, 1]."""
    import cifar

    if name not in PHOTO_MODELS:
        return getattr(cifar, name)().requires_grad_(False)
    loaded = Classifier(PHOTO_MODELS[name])
    normalise = cifar.Normalize(list(loaded.inputs.mean), list(loaded.inputs.std))
    return torch.nn.Sequential(normalise, loaded.network).eval().requires_grad_(False)


def image_set(name, rows=None):
    images = open_images(SHARED / "data" / ("nips2017" if name in PHOTO_MODELS else "cifar10"))
    return images if rows is None else images.subset(rows)


def tensors(name, rows):
    images = image_set(name)
    frame = Classifier(model_name(name)).runner_for(images).frame
    batch = images.read(rows, frame)
    labels = torch.tensor(batch.labels)
    return torch.from_numpy(batch.pixels), (
        labels < animals.ANIMALS
    ).long() if name == "animals" else labels


def held_out(name):
    return tensors(name, NIPS_HELD_OUT if name in PHOTO_MODELS else HELD_OUT)


def detector(table, method="views", networks=None, passes_on=None):
    return Detector.from_table(table, method, 0.05, Tuning(passes_on=passes_on), networks)


def made_once(make):
    """Keeps what `make(name)` returns in the work folder."""

    @functools.wraps(make)
    def stored(name):
        path = WORK / f"{make.__name__}-{name}.pt"
        if not path.exists():
            WORK.mkdir(parents=True, exist_ok=True)
            torch.save(make(name), path)
        return torch.load(path)

    return stored


def timed(work):
    start = time.perf_counter()
    result = work()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return result, time.perf_counter() - start


def record(name, results):
    WORK.mkdir(parents=True, exist_ok=True)
    machine = {
        "cores": os.cpu_count(),
        "machine": platform.machine(),
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        "torch": str(torch.__version__),
    }
    (WORK / f"{name}.json").write_text(to_text({**machine, "results": results}, indent=1))


def released():
    """The environment in which `python -m scoreguard` is version 0.2.0."""
    if not (folder := WORK / RELEASE).exists():
        packed = subprocess.check_output(["git", "archive", RELEASE, "src"], cwd=ROOT)
        tarfile.open(fileobj=io.BytesIO(packed)).extractall(folder)  # noqa: SIM115
    return os.environ | {"PYTHONPATH": str(folder / "src")}


def command(*arguments, stdout=None, env=None):
    """Run the command line. Returns its seconds and its peak memory in MB."""
    # A small parent in between, since a child starts with its parent's peak as its own.
    watcher = (
        "import resource, subprocess, sys; status = subprocess.call(sys.argv[2:]); "
        "usage = resource.getrusage(resource.RUSAGE_CHILDREN); "
        "open(sys.argv[1], 'w').write(str(usage.ru_maxrss)); "
        "sys.exit(status > 1 or status < 0)"
    )
    with tempfile.NamedTemporaryFile("r") as peak:
        words = [sys.executable, "-c", watcher, peak.name, sys.executable, "-m", "scoreguard"]
        words += map(str, arguments)
        _, seconds = timed(lambda: subprocess.run(words, stdout=stdout, env=env, check=True))
        return {"seconds": seconds, "megabytes": int(peak.read()) / 1024}


def archive(rows):
    """These CIFAR-10 test images as an .npz file."""
    path = WORK / f"cifar-{rows.start}-{rows.stop}.npz"
    if not path.exists():
        WORK.mkdir(parents=True, exist_ok=True)
        batch = image_set("cifar", rows).read(range(len(rows)), Frame(3, 32, 32))
        np.savez(path, images=np.rint(batch.pixels * 255).astype(np.uint8), labels=batch.labels)
    return path


def fitting_file(name):
    if name not in PHOTO_MODELS:
        return archive(FITTING)
    path = WORK / "nips-fitting.parquet"
    if not path.exists():
        WORK.mkdir(parents=True, exist_ok=True)
        pq.write_table(pq.read_table(SHARED / "data/nips2017").take(list(NIPS_FITTING)), path)
    return path


def default_fit(name, *options):
    return fit_once("".join(["fit-", name, *options]), name, *options)


def fit_once(title, name, *options, env=None):
    """The folder of `scoreguard fit` with no other option. It is run, and timed, once."""
    out = WORK / title
    if not (out / "detector.safetensors").exists():
        given = ["--model", model_name(name), "--data", fitting_file(name), *options]
        given += ["--no-labels"] * (name == "animals")  # The file has ImageNet's.
        cost = command("fit", *given, "--out", out, env=env)
        print(f"{out.name}: {cost['seconds']:.0f} s, {cost['megabytes']:.0f} MB")
        record(out.name, cost)
    return out


def released_fit(name):
    return fit_once(f"released-{name}", name, env=released())


def training_images(name):
    return SHARED / "data" / ("imagenet-1000" if name in PHOTO_MODELS else "cifar10")


def hardened_fit(name):
    options = "--harden", training_images(name), "--harden-steps", HARDENING_STEPS[name]
    return fit_once(f"hardened-{name}", name, *options)


def both_guards(run, name):
    """The run's guard, and one from the same score table without the hardened copy."""
    guard = load(run / "detector.safetensors", model_name(name))
    networks = {k: v for k, v in guard.detector.networks.items() if k != "copy"}
    plain = detector(ScoreTable.read(run / "scores.parquet"), networks=networks)
    plain = replace(plain, likeness=guard.detector.likeness)
    parts = guard.classifier, guard.runner, guard.observer.views
    return {"hardened": guard, "no copy": Guard.of(plain, *parts)}


@functools.cache
def correct(name, count):
    """The first held-out images that the model gets right, and their labels."""
    images, labels = (part[: 2 * count] for part in held_out(name))
    right = torch.from_numpy(Classifier(model_name(name))(images)).argmax(dim=1) == labels
    return images[right][:count], labels[right][:count]
