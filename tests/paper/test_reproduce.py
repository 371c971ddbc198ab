import sys

import material
import numpy as np
import pytest
import torch
from material import SHARED, needs_shared
from safetensors.torch import load_file

from scoreguard import paper
from scoreguard.data.sources import open_images
from scoreguard.detection.table import ScoreTable
from scoreguard.errors import OutputError
from scoreguard.paper import published, tables, training

TINY = paper.Scale(20, 20, 2, bim_steps=1, cw_rounds=1, epochs=1, training_images=16)


@needs_shared
@pytest.mark.parametrize("name", published.NETWORKS)
def test_a_network_would_run_the_public_checkpoint(name):
    sys.path.append(str(SHARED / "models"))
    import paper_layouts

    paper_layouts.check(name, paper.network(name))


@needs_shared
def test_the_whole_experiment_at_a_tiny_size(tmp_path):
    test = open_images(SHARED / "data/cifar10")
    pictures = [test.fetch(row) for row in range(200)]
    # Every class is in both splits, so that a barely trained network is right about something.
    for label in range(10):
        for row, content in enumerate([c for c, its in pictures if its == label][:4]):
            path = tmp_path / f"data/{'test' if row < 2 else 'train'}/{label}/{row}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
    given = {"data": tmp_path / "data", "weights": SHARED / "models", "scale": TINY}
    result = paper.reproduce(tmp_path / "out", seed=3, **given)  # Every class gets to fit.
    assert sum(len(found["detection"]) for found in result["networks"].values()) == 24
    assert result["networks"]["resnet18"]["accuracy"] > 0.7
    assert sorted(p.parent.name for p in tmp_path.glob("out/*/weights-*")) == [
        "googlenet",
        "vgg19_bn",
    ]
    assert (tmp_path / "out/figure1.png").read_bytes().startswith(b"\x89PNG")
    assert paper.recompute(tmp_path / "out") == result
    (tmp_path / "again").mkdir()
    (tmp_path / "out/resnet18").rename(tmp_path / "again/resnet18")
    with pytest.raises(OutputError, match="other weights, data or settings"):
        paper.reproduce(tmp_path / "again", ["resnet18"], seed=1, **given)


def test_training_learns_and_a_resumed_run_equals_an_unbroken_one(tmp_path, monkeypatch):
    def small(_):
        layers = torch.nn.Conv2d(3, 16, 4, 4), torch.nn.BatchNorm2d(16), torch.nn.ReLU()
        return torch.nn.Sequential(*layers, torch.nn.Flatten(), torch.nn.Linear(1024, 10))

    def interrupted(*given):
        store(*given)
        raise KeyboardInterrupt

    def train(name):
        training.train(
            "small", images, tmp_path / name, epochs=30, seed=0, device=torch.device("cpu")
        )
        return load_file(tmp_path / name)

    pixels, labels = (part[:500] for part in material.digits())
    pixels = pixels.repeat(3, axis=1).repeat(2, axis=2).repeat(2, axis=3)
    images, store = open_images(pixels, labels), training._Trainer.store
    monkeypatch.setattr(training, "network", small)
    with monkeypatch.context() as patch:
        patch.setattr(training._Trainer, "store", interrupted)
        with pytest.raises(KeyboardInterrupt):
            train("resumed")
    torch.testing.assert_close(train("resumed"), weights := train("unbroken"), rtol=0, atol=0)
    (network := small(None).eval()).load_state_dict(weights)
    assert (
        material.logits_of(network, (pixels - 0.48) / 0.25).argmax(axis=1) == labels
    ).mean() > 0.7


def test_two_attacks_are_mixed_two_to_one_to_one():
    attack = np.repeat(["clean", "BIM", "Boundary"], [100, 100, 30])
    source = np.concatenate([np.arange(100), np.arange(100), np.arange(30)])
    table = ScoreTable.of(
        np.zeros((230, 1, 2)), source, np.where(source % 5, "fit", "test"), attack, success=False
    )
    mixed = tables.balanced(table, ["Boundary", "BIM"])
    assert [int((mixed.attack == name).sum()) for name in ("clean", "Boundary", "BIM")] == [
        60,
        30,
        30,
    ]
    assert sorted(mixed.source[mixed.is_clean]) == sorted(mixed.source[mixed.is_attacked])
    assert mixed.success.all()
