"""A tensor on the meta device has no values, so reading one back, which stalls a GPU, raises."""

import copy

import material
import pytest
import torch

from scoreguard import attacks
from scoreguard.attacks.sample import Sample
from scoreguard.attacks.target import Target


@pytest.fixture(scope="module")
def sample():
    images, labels = material.digits()
    return Sample.read(material.network(), images[:3], labels[:3])


def without_values(sample, search):
    runner = copy.copy(sample.runner)
    runner.device = torch.device("meta")
    network = copy.deepcopy(material.network()).to("meta").requires_grad_(False)
    runner.logits, runner.forward = network, lambda images, rough=False: network(images)
    return Target(runner), type(search)(**{k: v.to("meta") for k, v in vars(search).items()})


@pytest.mark.parametrize(
    "attack",
    [
        attacks.FGSM(),
        attacks.BIM(steps=2),
        attacks.PGD(steps=2),
        attacks.Momentum(steps=2),
        attacks.Patch(steps=2),
    ],
    ids=lambda attack: attack.name,
)
def test_a_whole_attack_reads_nothing_back(sample, attack):
    best = attack.start(*without_values(sample, sample.search(torch.arange(3), 0))).best
    assert (best.device.type, best.shape) == ("meta", sample.images.shape)


@pytest.mark.parametrize(
    "attack",
    [
        attacks.APGD(),
        attacks.APGD(loss="dlr"),
        attacks.Square(),
        attacks.Boundary(),
        attacks.CarliniWagner(),
    ],
    ids=lambda attack: attack.name,
)
def test_a_step_reads_nothing_back(sample, attack):
    target, state = without_values(
        sample, attack.start(sample.target(), sample.search(torch.arange(3), 0))
    )
    attack.step(target, state)
    assert (state.best.device.type, state.best.shape) == ("meta", sample.images.shape)
