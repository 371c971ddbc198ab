import material
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from scoreguard import paper
from scoreguard.errors import OutputError
from scoreguard.images.sources import open_images
from scoreguard.paper import growth, published, training

STEPS = 200
EPOCHS = 50


def small(_=None):
    layers = nn.Conv2d(3, 16, 4, 4), nn.BatchNorm2d(16), nn.ReLU()
    return nn.Sequential(*layers, nn.Conv2d(16, 32, 8), nn.Flatten(), nn.Linear(32, 10))


@pytest.fixture
def digits():
    pixels, labels = (part[:500] for part in material.digits())
    return pixels.repeat(3, axis=1).repeat(2, axis=2).repeat(2, axis=3), labels


@pytest.fixture
def train(digits, tmp_path, monkeypatch):
    monkeypatch.setattr(training, "network", small)
    monkeypatch.setattr(training, "_NARROW_SHARE", 0.5)
    monkeypatch.setattr(training, "_STEPS_BETWEEN_CHECKPOINTS", 20)
    step = training.Trainer.step

    def train(name, grow, interrupt_after=STEPS):
        turns = iter(range(interrupt_after))

        def counted(*given):
            if next(turns, None) is None:
                raise KeyboardInterrupt
            step(*given)

        monkeypatch.setattr(training.Trainer, "step", counted)
        settings = {"epochs": EPOCHS, "grow": grow, "seed": 0, "device": torch.device("cpu")}
        training.train("small", open_images(*digits), tmp_path / name, **settings)
        return load_file(tmp_path / name)

    return train


@pytest.mark.parametrize("grow", [False, True])
def test_training_learns_and_a_resumed_run_equals_an_unbroken_one(train, digits, grow):
    # The last checkpoints lie before the network grows, just where it does, and after.
    for steps in (45, 65, 45):
        with pytest.raises(KeyboardInterrupt):
            train("resumed", grow, steps)
    with pytest.raises(OutputError, match="other data, epochs or seed"):
        train("resumed", not grow)
    weights = train("unbroken", grow)
    torch.testing.assert_close(train("resumed", grow, 60), weights, rtol=0, atol=0)
    (network := small().eval()).load_state_dict(weights)
    pixels, labels = digits
    logits = material.logits_of(network, (pixels - 0.48) / 0.25)
    assert (logits.argmax(axis=1) == labels).mean() > 0.7


@pytest.mark.parametrize("name", published.NETWORKS)
def test_growing_keeps_the_scores_and_lets_twin_channels_part(name):
    torch.manual_seed(0)
    narrow, images = growth.halved(paper.network(name)), torch.randn(4, 3, 32, 32)
    with torch.no_grad():  # Settled statistics, without which every image scores alike.
        for _ in range(20):
            narrow(images)
    wide = growth.grown(narrow, paper.network(name)).eval()
    sizes = [sum(map(torch.numel, each.parameters())) for each in (narrow, wide)]
    assert sizes[1] / sizes[0] == pytest.approx(4, abs=0.05)
    scores, expected = wide(images), narrow.eval()(images)
    assert (scores - expected).abs().max() < 0.01 * expected.std(dim=0).mean()
    (gradient,) = torch.autograd.grad(scores[:, 0].sum(), next(wide.parameters()))
    assert (gradient[::2] - gradient[1::2]).norm() > 0.05 * gradient.norm()
