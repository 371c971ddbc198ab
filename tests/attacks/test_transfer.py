"""Attacks from surrogates, in Python and through the jobs."""

import csv
import json

import material
import numpy as np
import pytest
import torch
from torch import nn

import scoreguard
from scoreguard import Classifier, attacks
from scoreguard.errors import InputError, ModelError
from scoreguard.images.labels import matched_classes
from scoreguard.scores.table import ScoreTable

IMAGES, LABELS = (part[:100] for part in material.digits())
NAMES = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
EPSILON = 60 / 255


def backwards(images):
    return material.network(seed=1)(images).flip(1)


def test_the_victim_only_judges():
    def service(images):
        return material.logits_of(material.network(), np.asarray(images))

    moved = attacks.Transfer(material.network(seed=1), epsilon=EPSILON)(service, IMAGES, LABELS)
    direct = attacks.Momentum(epsilon=EPSILON)(material.network(seed=1), IMAGES, LABELS)
    np.testing.assert_array_equal(moved.images, direct.images)
    assert set(moved.queries) == {1}
    assert moved.success.mean() > 0.5


def test_one_step_on_linear_surrogates_follows_their_mean_weights():
    weights = np.random.default_rng(0).normal(size=(2, 256, 1)).astype(np.float32)
    models = [lambda x, w=w: (x.flatten(1) - 0.5) @ torch.from_numpy(w) for w in weights]
    grey = np.full((1, 1, 16, 16), 128 / 255, np.float32)
    result = attacks.Transfer(models, steps=1, diversity=0)(models[0], grey, [0])
    np.testing.assert_allclose(
        255 * (result.images - grey).ravel(), 8 * np.sign(weights.sum(axis=0)).ravel(), atol=1e-3
    )


def test_smoothing_makes_neighbours_agree():
    def likeness(smoothing):
        attack = attacks.Momentum(smoothing=smoothing, diversity=0)
        change = attack(material.network(), 0.2 + 0.6 * IMAGES).images - (0.2 + 0.6 * IMAGES)
        return np.corrcoef(change[..., 1:].ravel(), change[..., :-1].ravel())[0, 1]

    assert likeness(2) > likeness(0) + 0.2


def test_classes_are_matched_by_name():
    model = Classifier(material.network(), class_names=NAMES)
    turned = Classifier(backwards, class_names=[name.title() for name in NAMES[::-1]])
    found, expected = (
        attacks.Transfer(each, epsilon=EPSILON)(model, IMAGES).images
        for each in (turned, lambda images: backwards(images).flip(1))
    )
    assert (found == expected).mean() > 0.98


def test_a_surrogate_may_take_another_size_colour_and_scale():
    def large(images):
        assert images.shape[1:] == (3, 32, 32)
        return material.network(seed=1)(nn.functional.avg_pool2d(images[:, :1] / 2 + 0.5, 2))

    surrogate = Classifier(large, size=32, mean=0.5, std=0.5)
    result = attacks.Transfer(surrogate, epsilon=EPSILON)(material.network(), IMAGES)
    assert result.success.mean() > 0.5


@pytest.mark.parametrize(
    ("surrogate", "names", "cause"),
    [
        (lambda x: backwards(x)[:, :7], None, "it has 7 classes, and the model 10"),
        (backwards, [*NAMES[:9], "ten"], "no classes named 'nine'"),
        (backwards, None, "cannot be matched by position"),
    ],
)
def test_a_surrogate_with_other_classes_is_refused(surrogate, names, cause):
    model = Classifier(material.network(), class_names=NAMES)
    with pytest.raises(InputError, match=cause):
        scoreguard.fit(model, IMAGES, surrogates=[Classifier(surrogate, class_names=names)])


def test_a_transfer_needs_a_surrogate_with_gradients():
    with pytest.raises(InputError, match="give --surrogate"):
        scoreguard.fit(material.network(), IMAGES, attacks="transfer")
    with pytest.raises(ModelError, match="gives no gradients"):
        attacks.Transfer(lambda x: backwards(x).detach())(material.network(), IMAGES)


def test_synonyms_and_namesakes_are_matched():
    ours = ["tench, Tinca tinca, n01", "crane, n02", "maillot, n03", "maillot, tank suit", "crane"]
    theirs = ["Tench", "crane", "maillot", "maillot, tank suit", "crane", "other"]
    assert matched_classes(ours, theirs) == [0, 1, 2, 3, 4]
    with pytest.raises(ValueError, match="'cat, dog' stands for several"):
        matched_classes(["cat", "dog"], ["cat, dog", "bird"])


def test_a_surrogate_is_measured_and_changes_no_detector(tmp_path):
    quick = {"attacks": "ddn:steps=8", "views": "median", "audit": False}
    plain = scoreguard.fit(material.network(), IMAGES, **quick)
    guard = scoreguard.fit(
        material.network(), IMAGES, surrogates=[material.network(seed=1)], out=tmp_path, **quick
    )
    np.testing.assert_array_equal(guard.detector.calibration, plain.detector.calibration)
    table = ScoreTable.read(tmp_path / "scores.parquet")
    assert set(table.part[table.attack == "transfer:8/255"]) == {"test"}


MODELS = """
import material, scoreguard
def model():
    return material.network()
def other():
    network = material.network(seed=1)
    return scoreguard.Classifier(lambda x: network(x / 4 + 0.5), mean=0.5, std=0.25)
"""


def test_the_commands_take_surrogates(cli, tmp_path):
    (file := tmp_path / "models.py").write_text(MODELS)
    np.savez(tmp_path / "fit.npz", images=IMAGES, labels=LABELS)
    np.savez(tmp_path / "new.npz", images=material.digits()[0][100:140])
    models = ["--model", f"{file}:model", "--surrogate", f"{file}:other"]
    new, strong = ["--data", tmp_path / "new.npz"], ["--attacks", "transfer:60/255"]
    fit = ["--data", tmp_path / "fit.npz", "--views", 1, "--no-audit", "--out", tmp_path]
    assert cli("fit", *models, *strong, *fit).status == 0
    detector = tmp_path / "detector.safetensors"
    assert cli("evaluate", detector, *models, *new, *strong, "--out", tmp_path / "e").status == 0
    (facts,) = json.loads((tmp_path / "e/metrics.json").read_text())["attacks"].values()
    assert facts["settings"]["surrogate"] == f"{file}:other"
    assert cli("attack", *models, *new, "--epsilon", "60/255", "--out", tmp_path / "a").status == 0
    rows = list(csv.DictReader((tmp_path / "a/attacks.csv").read_text().splitlines()))
    assert np.mean([row["success"] == "True" for row in rows]) == facts["yield"]["rate"] > 0.5


@pytest.mark.hub
def test_imagenet_models_of_two_libraries_match_class_for_class():
    models = "timm:resnet18.a1_in1k", "hf:microsoft/resnet-50"
    names = [Classifier(model).inputs.class_names for model in models]
    assert matched_classes(*names) == matched_classes(*names[::-1]) == list(range(1000))
