"""What every attack promises."""

import gc
from dataclasses import replace

import foolbox
import material
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from scoreguard import Classifier, attacks
from scoreguard.attacks import geometry, registry
from scoreguard.errors import InputError, ModelError
from scoreguard.images.decode import decode, encode

ALL = [
    attacks.FGSM(epsilon=40 / 255),
    attacks.BIM(epsilon=1.5, steps=10),
    attacks.PGD(epsilon=40 / 255, steps=10),
    attacks.CarliniWagner(),
    attacks.DDN(steps=20),
    attacks.Boundary(steps=150),
    attacks.HopSkipJump(steps=4),
    attacks.APGD(epsilon=40 / 255, steps=20),
    attacks.APGD(epsilon=40 / 255, steps=10, loss="dlr", rivals=3, early_stop=False),
    attacks.Momentum(epsilon=50 / 255, smoothing=0.5),
    attacks.Transfer(material.network(seed=1), epsilon=70 / 255),
    attacks.Square(epsilon=50 / 255, steps=300),
    attacks.Patch(side=8, steps=15),
]
FOREIGN = [
    attacks.Foreign(foolbox.attacks.L2DeepFoolAttack(steps=20)),
    attacks.Foreign(foolbox.attacks.L2BasicIterativeAttack(), epsilon=1.5),
    attacks.Foreign(material.art_attack()),
]
every_attack = pytest.mark.parametrize("attack", ALL + FOREIGN, ids=lambda attack: attack.name)
IMAGES, LABELS = (part[:24] for part in material.digits())


@every_attack
def test_a_success_survives_png_alone_and_in_a_batch(attack):
    model = material.network()
    result = attack(model, IMAGES, LABELS)
    saved = np.stack([decode(encode(image)) for image in result.images])
    np.testing.assert_array_equal(saved, result.images)
    alone = np.concatenate([material.logits_of(model, image[None]) for image in saved])
    right = material.logits_of(model, IMAGES).argmax(axis=1) == LABELS
    for logits in (alone, material.logits_of(model, saved)):
        np.testing.assert_array_equal(result.success, right & (logits.argmax(axis=1) != LABELS))
    norms = np.linalg.norm((saved - IMAGES).reshape(len(saved), -1), attack.order, axis=1)
    np.testing.assert_allclose(result.norm, norms, rtol=1e-4)
    assert result.success.mean() > 0.6
    assert norms.max() <= attack.budget * 1.001


@pytest.mark.parametrize("attack", ALL + FOREIGN[1:2], ids=lambda attack: attack.name)
def test_with_targets_only_the_target_is_a_success(attack):
    model, targets = material.network(), (LABELS + 3) % 10
    if isinstance(attack, attacks.FixedBudgetAttack | attacks.Foreign):
        attack = replace(attack, epsilon=2 * attack.epsilon)
    result = attack(model, IMAGES, LABELS, targets=targets)
    before, after = (material.logits_of(model, x).argmax(axis=1) for x in (IMAGES, result.images))
    np.testing.assert_array_equal(result.success, (before == LABELS) & (after == targets))
    # An attack that ignored its targets would hit one in nine.
    assert result.success.mean() > 0.3


@pytest.mark.parametrize(
    ("targets", "cause"),
    [
        (LABELS[2], "target of image 2 equals its label"),
        (10, "not one of the model's 10 classes"),
        (-1, "not one of"),
        ("cat", "'cat' is not one of"),
        ([1, 2], "2 targets for 3 images"),
    ],
)
def test_bad_targets_are_refused(targets, cause):
    with pytest.raises(InputError, match=cause):
        attacks.PGD()(material.network(), IMAGES[:3], LABELS[:3], targets=targets)


def test_a_target_may_be_one_name():
    model = Classifier(material.network(), class_names=list("abcdefghij"))
    result = attacks.DDN(steps=20)(model, IMAGES[LABELS != 7][:5], targets="h")
    assert result.logits.argmax(axis=1).tolist() == [7] * 5


def test_the_contract_covers_the_registry():
    assert {attack.name for attack in ALL} == set(registry.KINDS)


@pytest.mark.parametrize("attack", ALL, ids=lambda attack: attack.name)
def test_an_image_does_not_depend_on_its_batch_mates(attack):
    # In float64, so that rounding cannot differ with the batch's size.
    model = Classifier(material.network().double(), fast=False)
    together, apart = attack(model, IMAGES[:10]), attack(model, IMAGES[[7, 2]])
    np.testing.assert_array_equal(together.queries[[7, 2]], apart.queries)
    np.testing.assert_allclose(together.norm[[7, 2]], apart.norm, rtol=0.02)


def test_the_seed_decides_the_random_start():
    model, attack = Classifier(material.network()), attacks.PGD(steps=2)
    first, again, other = (replace(attack, seed=s)(model, IMAGES).images for s in (1, 1, 2))
    np.testing.assert_array_equal(first, again)
    assert (first != other).any()


@every_attack
def test_an_image_that_was_already_wrong_is_no_success(attack):
    wrong = (material.logits_of(material.network(), IMAGES[:4]).argmax(axis=1) + 1) % 10
    assert not attack(material.network(), IMAGES[:4], wrong).success.any()


def test_a_failure_is_not_a_success():
    result = attacks.FGSM(epsilon=1 / 255)(material.network(), IMAGES, LABELS)
    assert result.success.mean() < 0.2


@pytest.mark.parametrize("factor", [0.0, np.nan])
@pytest.mark.parametrize("attack", ALL[:5], ids=lambda attack: attack.name)
def test_a_broken_gradient_fails_only_its_own_image(attack, factor):
    model = material.network()

    def broken(images):
        if images.requires_grad:
            marked = (images[:, :1, :2, :2].mean((2, 3), keepdim=True) > 0.6).detach()
            images = images.clone()
            images.register_hook(lambda gradient: gradient * torch.where(marked, factor, 1.0))
        return model(images)

    images = IMAGES.copy()
    images[:3, :, :2, :2] = 1
    result = attack(broken, images)
    assert np.isfinite(result.images).all()
    assert not result.success[:3].any()
    assert result.success[3:].mean() > 0.6


@pytest.mark.parametrize("attack", ALL[5:7], ids=lambda attack: attack.name)
def test_without_adversarial_noise_another_class_is_the_start(attack):
    pattern = torch.tensor(IMAGES[0])

    def model(images):  # Only images very near the pattern are in class 1.
        distance = (images - pattern).flatten(1).norm(dim=1)
        return torch.stack([distance - 1, 1 - distance], dim=1)

    assert attack(model, IMAGES[:4]).success.all()
    alone = attack(model, IMAGES[1:4])
    assert not alone.success.any()
    np.testing.assert_array_equal(alone.images, IMAGES[1:4])


def test_running_out_of_memory_halves_the_batch():
    model = material.network().double()

    def small(images):
        if images.requires_grad and len(images) > 13:
            raise torch.OutOfMemoryError("out of memory")
        return model(images.double())

    result = ALL[2](small, IMAGES)
    np.testing.assert_array_equal(result.images, ALL[2](lambda x: model(x.double()), IMAGES).images)


def test_hundreds_of_batches_leave_no_tensors_behind():
    model = Classifier(material.network())

    def tensors_after(batches):
        for _ in range(batches):
            ALL[0](model, IMAGES[:2])
        gc.collect()
        return sum(type(thing) is torch.Tensor for thing in gc.get_objects())

    before = tensors_after(2)
    assert tensors_after(200) <= before


def test_gradient_attacks_refuse_a_model_without_gradients():
    model = material.network()
    with pytest.raises(ModelError, match="needs gradients"):
        ALL[0](lambda images: material.logits_of(model, np.asarray(images.detach())), IMAGES)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [({"epsilon": 8}, "8/255"), ({"epsilon": 1e-4}, "1/255"), ({"steps": 0}, "positive")],
)
def test_bad_settings_are_refused(settings, cause):
    with pytest.raises(InputError, match=cause):
        attacks.PGD(**settings)


@pytest.mark.parametrize(
    ("attack", "wanted"),
    [
        (attacks.FGSM(quantize=False), 0.5),
        (attacks.BIM(steps=10), 0.95),
        (attacks.BIM(steps=30, relative_step=0.05), 0.8),  # Its first steps fall well short.
    ],
)
def test_tuning_reaches_the_wanted_success(attack, wanted):
    model, images = Classifier(material.network()), material.digits()[0][:200]
    tuned = attacks.tune_epsilon(attack, model, images, success=wanted)
    assert tuned(model, images).success.mean() == pytest.approx(wanted, abs=0.02)


def test_tuning_lengthens_a_carlini_wagner_that_fails():
    model, short = Classifier(material.network()), attacks.CarliniWagner(steps=2, rounds=1)
    short = replace(short, step_size=0.5)
    assert not short(model, IMAGES).success.all()
    assert attacks.tune_carlini_wagner(short, model, IMAGES)(model, IMAGES).success.all()


@given(st.integers(0, 2**31), st.floats(1 / 255, 0.5))
def test_rounding_stays_within_the_budget(seed, epsilon):
    generator = torch.Generator().manual_seed(seed)
    originals = geometry.rounded(torch.rand(3, 3, 5, 5, generator=generator))
    images = (originals + torch.randn(originals.shape, generator=generator) * epsilon).clamp(0, 1)
    for rounding, order in ((geometry.round_within_box, np.inf), (geometry.round_within_ball, 2)):
        result = rounding(images, originals, epsilon)
        assert geometry.length(result - originals, order).max() <= epsilon + 1e-5
        assert torch.equal(result, geometry.rounded(result))
