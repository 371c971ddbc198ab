import json

import material
import numpy as np
import pytest
import torch
from torch import nn

import scoreguard
from scoreguard import attacks
from scoreguard.attacks.sample import Sample
from scoreguard.detection.gates import validates
from scoreguard.evaluation.metrics import Metrics
from scoreguard.records import from_json
from scoreguard.report.text import summary
from scoreguard.scores.table import ScoreTable
from scoreguard.texture import training
from scoreguard.texture.network import TextureNetwork

IMAGES, LABELS = material.digits()
QUICK = {"attacks": "fgsm", "views": 0, "audit": False}


@pytest.fixture(scope="module")
def transferred():
    attack = attacks.Transfer(material.network(seed=1), epsilon=64 / 255)
    result = attack(material.network(), IMAGES[600:900], LABELS[600:900])
    assert result.success.sum() > 50
    return result.images[result.success]


@pytest.fixture
def trainings(monkeypatch):
    """The arguments of each training."""
    calls, train = [], training.train
    monkeypatch.setattr(training, "train", lambda *given: calls.append(given) or train(*given))
    return calls


def without_gradients(network):
    return lambda images: torch.from_numpy(material.logits_of(network, images.cpu()))


def test_it_catches_transfer_that_the_scores_miss(guard, transferred):
    logits = guard.observer.pixels(guard.runner, transferred).logits
    assert guard.check(transferred).flagged.mean() > 0.95
    assert guard.detector.check(logits).flagged.mean() < 0.9
    assert guard.check(IMAGES[600:]).flagged.mean() < 0.1


def test_the_summary_and_the_report_show_each_gate(run):
    metrics = from_json(json.loads((run / "metrics.json").read_text()), Metrics)
    alone = metrics.own.attackers["white-box"].gates
    table = ScoreTable.read(run / "scores.parquet")
    threshold = np.sort(table.gates["texture"][table.part == "calibration"])[-7]
    rows = table[(table.part == "test") & table.success]
    names = metrics.own.attackers["white-box"].attacks
    caught = [rows.gates["texture"][rows.attack == name] > threshold for name in names]
    expected = np.mean([each.mean() for each in caught if len(each)])
    assert alone["texture"].rate == pytest.approx(expected, abs=0.03)
    assert "texture alone" in "".join(summary(metrics))
    assert "<th>Texture alone</th>" in (run / "report.html").read_text()


def test_no_image_that_trains_it_validates_calibrates_or_measures(trainings, tmp_path):
    scoreguard.fit(material.network(), IMAGES[:120], out=tmp_path, **QUICK)
    table = ScoreTable.read(tmp_path / "scores.parquet")
    allowed = table.source[(table.part == "fit") & ~validates(table.source)]
    shown = {image.round(decimals=3).numpy().tobytes() for image in trainings[0][0].images}
    assert len(shown) > 40
    assert shown <= {x.round(decimals=3).numpy().tobytes() for x in torch.tensor(IMAGES[allowed])}


@pytest.mark.parametrize("options", [{"texture": False}, {"method": "paper"}])
def test_a_detector_from_scores_alone_trains_nothing(trainings, options):
    guard = scoreguard.fit(material.network(), IMAGES[:80], **QUICK, **options)
    assert (trainings, guard.metrics["gates"]) == ([], ["scores"])


def test_a_model_without_gradients_gets_it_from_a_distilled_network(transferred):
    sample = Sample.read(without_gradients(material.network()), IMAGES[:200], None)
    assert not sample.runner.has_gradients
    network = TextureNetwork.of(training.train(sample, None, 0, False), 1, torch.device("cpu"))
    threshold = network(torch.tensor(IMAGES[900:])).quantile(0.99)
    assert (network(torch.tensor(transferred)) > threshold).float().mean() > 0.95


def test_a_surrogate_that_taught_it_is_not_measured(trainings):
    options = QUICK | {"attacks": "square:epsilon=0.3:steps=60"}
    model, surrogate = without_gradients(material.network()), material.network(seed=1)
    metrics = scoreguard.fit(model, IMAGES[:80], surrogates=[surrogate], **options).metrics
    assert trainings[0][1] is not None
    assert list(metrics["attacks"]) == [options["attacks"]]
    assert any("name a second surrogate" in notice for notice in metrics["notices"])


def pooling_model(channels):
    torch.manual_seed(0)
    layers = nn.Conv2d(channels, 8, 3, padding=1), nn.ReLU(), nn.AdaptiveAvgPool2d(2)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(32, 3)).eval()


def smooth_images(count, shape):
    coarse = torch.rand(count, shape[0], 2, 2, generator=torch.Generator().manual_seed(0))
    return (nn.functional.interpolate(coarse, shape[1:], mode="bilinear") * 255).round() / 255


@pytest.mark.parametrize("shape", [(1, 8, 8), (3, 9, 70), (3, 80, 67), (4, 20, 20)])
def test_it_learns_at_any_size_and_number_of_channels(shape):
    model, images = pooling_model(shape[0]), smooth_images(80, shape)
    sample, for_low_rate = Sample.read(model, images[:40], None), shape[0] == 1
    weights = training.train(sample, None, 0, False, for_low_rate)
    network = TextureNetwork.of(weights, shape[0], torch.device("cpu"))
    attacked = attacks.FGSM(epsilon=12 / 255)(model, images[40:]).images
    assert (network(attacked) > network(images[40:])).float().mean() > 0.9


def test_a_seed_gives_one_network_and_leaves_the_callers_randomness_alone():
    sample = Sample.read(material.network(), IMAGES[:10], None)
    state = torch.get_rng_state()
    first, again, other = (training.train(sample, None, seed, False) for seed in (0, 0, 1))
    np.testing.assert_equal(first, again)
    assert (first["head.weight"] != other["head.weight"]).any()
    assert torch.equal(state, torch.get_rng_state())


def test_a_default_fit_takes_a_narrow_image():
    guard = scoreguard.fit(pooling_model(1), smooth_images(60, (1, 4, 200)), views=0, audit=False)
    assert guard.metrics["attacks"]["patch"]["settings"]["area"] == 4 / 200
