"""Training a copy: what it learns, when it stops, and that it resumes."""

import signal
import subprocess
import sys

import material
import numpy as np
import pytest
import torch
from torch import nn

import scoreguard
from scoreguard import attacks
from scoreguard.attacks.geometry import box, each
from scoreguard.attacks.sample import Sample
from scoreguard.errors import HardeningError, InputError, ModelError
from scoreguard.hardening import training
from scoreguard.hardening.copy import Copy, own_network
from scoreguard.hardening.pool import pooled
from scoreguard.hardening.recipe import Hardening
from scoreguard.hardening.watch import Watch
from scoreguard.models.context import neutral

IMAGES, LABELS = (part[:300] for part in material.digits())
TRAINING = material.training_digits()
EPSILON = 24 / 255


@neutral()
def trained(model, images=TRAINING, steps=120, seed=0, epsilon=EPSILON):
    probe, recipe = Sample.read(model, IMAGES, None), Hardening.on(images, 1, steps, epsilon)
    with pooled(recipe.images, probe.runner, np.zeros(0, np.uint64), None, False) as pool:
        weights = training.train(own_network(probe.runner), pool, probe, recipe, seed, None, False)
    return Copy.restored(weights, probe.runner, None).model.runner.adapter


def withstood(model):
    """The share of all images that stay right under an attack."""
    result = attacks.PGD(epsilon=EPSILON, steps=10)(model, IMAGES, LABELS)
    return (result.logits.argmax(axis=1) == LABELS).mean()


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches, self.places = nn.Conv2d(1, 32, 4, 4), nn.Parameter(torch.randn(1, 16, 32) / 9)
        self.block = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True, norm_first=True)
        self.head, self.unused = nn.Linear(16 * 32, 10), nn.Linear(2, 2)
        self.temperature = nn.Parameter(torch.tensor(1.0))

    def forward(self, images):
        tokens = self.patches(images).flatten(2).mT + self.places
        return self.head(self.block(tokens).flatten(1)) * self.temperature


def transformer():
    torch.manual_seed(0)
    network, images = Transformer(), torch.tensor(TRAINING)
    labels = torch.tensor(material.logits_of(material.network(), TRAINING)).argmax(dim=1)
    optimiser = torch.optim.Adam(network.parameters(), 5e-3)
    for rows in torch.randint(len(images), (250, 32)):
        optimiser.zero_grad()
        nn.functional.cross_entropy(network(images[rows]), labels[rows]).backward()
        optimiser.step()
    return network.eval()


class Viewing(nn.Module):
    def __init__(self):
        super().__init__()
        self.network = material.network()

    def forward(self, images):
        maps = self.network[:-2](images)
        return self.network[-1](maps.view(len(maps), -1))


def with_softmax():
    return nn.Sequential(material.network(), nn.Softmax(dim=1))


def exported():
    example, free = (torch.tensor(IMAGES[:2]),), [{0: torch.export.Dim("N")}]
    return torch.export.export(material.network(), example, dynamic_shapes=free)


@pytest.mark.parametrize("build", [transformer, Viewing, with_softmax, exported])
def test_the_copy_withstands_more_than_the_model(build):
    model = build()
    assert withstood(trained(model)) > withstood(model) + 0.05


def test_a_seed_gives_one_copy():
    first, again, other = (
        material.logits_of(trained(material.network(), steps=5, seed=seed).cpu(), IMAGES[:9])
        for seed in (0, 0, 1)
    )
    np.testing.assert_array_equal(first, again)
    assert np.abs(first - other).max() > 1e-3


KILLED = """
import os, signal, sys, material, scoreguard
from scoreguard.hardening import training
step, training._SECONDS_BETWEEN_CHECKPOINTS = training._step, 0
def doomed(trainer, forward, number, *rest):
    if number == 17:
        os.kill(os.getpid(), signal.SIGKILL)
    step(trainer, forward, number, *rest)
training._step = doomed
scoreguard.fit(*sys.argv[1:3], harden=material.training_digits(), out=sys.argv[3], **%r)
"""


def test_a_run_that_is_killed_in_training_resumes_to_the_same_result(files, tmp_path, monkeypatch):
    options = {"attacks": "fgsm", "views": ["median"], "texture": False, "audit": False}
    options |= {"harden_steps": 30, "limit": 300}
    words = [sys.executable, "-c", KILLED % options, files.model, files.fit, tmp_path]
    assert subprocess.run(words, cwd=material.ROOT / "tests").returncode == -signal.SIGKILL
    (checkpoint,) = tmp_path.glob("*/*.checkpoint")
    assert checkpoint.stat().st_mode & 0o077 == 0
    unbroken = scoreguard.fit(files.model, files.fit, harden=TRAINING, **options)
    numbers, step = [], training._step
    monkeypatch.setattr(training, "_step", lambda *given: numbers.append(given[2]) or step(*given))
    resumed = scoreguard.fit(files.model, files.fit, harden=TRAINING, out=tmp_path, **options)
    assert numbers == list(range(17, 30))
    np.testing.assert_equal(resumed.detector.networks["copy"], unbroken.detector.networks["copy"])
    assert resumed.check(IMAGES).records() == unbroken.check(IMAGES).records()


NOISE = np.random.default_rng(0).random((300, 1, 16, 16), np.float32)
SOME_CLASSES = TRAINING[material.logits_of(material.network(), TRAINING).argmax(axis=1) < 4]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"harden": TRAINING[:60]}, "at least 100 training images, and there are 60"),
        ({"harden": IMAGES}, "there are 0. Left out 300 .* among the clean images"),
        ({"harden": TRAINING[:104]}, "104 training images are too few for 10 classes"),
        ({"harden": NOISE}, "not of the kind"),
        ({"harden": SOME_CLASSES}, "or lack classes"),
        ({"harden": TRAINING, "harden_epsilon": 1, "harden_steps": 600}, "--harden-epsilon"),
        ({"harden": TRAINING, "harden_steps": 0}, "positive number of steps"),
        ({"harden": TRAINING, "harden_epsilon": 2}, "did you mean 2/255"),
        ({"harden": TRAINING, "method": "paper"}, "paper takes no hardened copy"),
        ({"harden": TRAINING, "hardened_model": "unread.onnx"}, "not both"),
        ({"harden_steps": 5}, "only with --harden"),
    ],
)
def test_what_cannot_work_stops_before_any_attack(options, cause):
    def attack(model, images, labels):
        pytest.fail("an attack ran")

    with pytest.raises(InputError, match=cause):
        scoreguard.fit(material.network(), IMAGES, attacks=[attack], **options)


def test_a_model_without_weights_points_to_the_other_way():
    network = material.network()
    with pytest.raises(ModelError, match="--hardened-model"):
        scoreguard.fit(lambda x: network(x.cpu()), IMAGES, harden=TRAINING)


def watching(clean, trained_on, held_back):
    network = material.network()
    samples = (
        Sample.read(scoreguard.Classifier(network, device="cpu"), each, None)
        for each in (clean, trained_on, held_back)
    )
    return Watch(*samples, 700, 0.25), network


def test_the_watch_sees_a_copy_that_learned_only_the_first_step():
    watch, network = watching(IMAGES, TRAINING[:64], TRAINING[64:128])
    known = torch.tensor(TRAINING[:64]).flatten(1)

    def collapsed(images):
        """Right wherever pixels have moved by the whole budget, as after one signed step."""
        originals = known[torch.cdist(images.flatten(1), known).argmin(dim=1)].view_as(images)
        low, high = box(originals, 0.25)
        is_one_step = (
            ((images == low) | (images == high) | (images == originals)).flatten(1).all(dim=1)
        )
        return network(images.where(~each(is_one_step) | images.requires_grad, originals))

    with torch.no_grad():
        watch(network)
        with pytest.raises(HardeningError, match="collapsed"):
            watch(collapsed)


@pytest.mark.parametrize(("remembered", "cause"), [(64, "too few"), (128, "not of the kind")])
def test_the_watch_tells_too_few_images_from_images_of_another_kind(remembered, cause):
    watch, network = watching(IMAGES, TRAINING[:64], TRAINING[64:128])
    known = torch.tensor(TRAINING[:remembered]).flatten(1)

    def narrow(images):
        return network(images) * (
            torch.cdist(images.flatten(1), known).amin(dim=1, keepdim=True) < 0.05
        )

    with torch.no_grad(), pytest.raises(HardeningError, match=cause):
        watch(narrow)
