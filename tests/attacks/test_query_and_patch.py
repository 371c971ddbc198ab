"""APGD, Square and Patch on a linear model, where the best attack is known."""

import numpy as np
import pytest
import torch

from scoreguard import Classifier, attacks
from scoreguard.attacks.registry import read_attacks
from scoreguard.errors import InputError

RNG = np.random.default_rng(0)
IMAGES = (RNG.integers(100, 156, (60, 3, 8, 8)) / 255).astype(np.float32)
WEIGHTS = RNG.normal(size=(6, 192)).astype(np.float32)
LOGITS = (IMAGES.reshape(60, -1) - 0.5) @ WEIGHTS.T
LABELS = LOGITS.argmax(axis=1)


def linear(images):
    return (images.flatten(1) - 0.5) @ torch.from_numpy(WEIGHTS).T


def can_fall(epsilon):
    """A budget closes a gap by epsilon times the L1 distance of the two classes' weights."""
    reach = epsilon * np.abs(WEIGHTS[LABELS, None] - WEIGHTS).sum(axis=2)
    return (LOGITS.max(axis=1, keepdims=True) - LOGITS < reach).any(axis=1)


@pytest.mark.parametrize(
    ("attack", "misses"),
    [
        (attacks.APGD(epsilon=1 / 255, steps=20, loss="dlr"), 0),
        (attacks.APGD(epsilon=1 / 255, steps=20), 4),
        (attacks.Square(epsilon=1 / 255, steps=3000), 4),
    ],
)
def test_it_fools_the_images_that_can_be_fooled(attack, misses):
    success, possible = attack(linear, IMAGES).success, can_fall(attack.epsilon)
    assert 15 < possible.sum() < 55
    assert not (success & ~possible).any()
    assert (possible & ~success).sum() <= misses


def test_apgd_ends_surer_and_later_without_its_early_stop():
    early, late = (attacks.APGD(steps=20, early_stop=s)(linear, IMAGES) for s in (True, False))
    leads = [r.logits.max(axis=1) - r.logits[np.arange(60), LABELS] for r in (early, late)]
    assert leads[0].mean() < leads[1].mean()
    assert early.queries.max() < 10 < 20 < late.queries.min()


def test_square_counts_its_queries_and_needs_no_gradient():
    calls = []

    def service(images):
        calls.append(len(images))
        return (np.asarray(images).reshape(len(images), -1) - 0.5) @ WEIGHTS.T

    model = Classifier(service)
    model(IMAGES)
    calls.clear()
    result = attacks.Square(epsilon=1 / 255, steps=50)(model, IMAGES)
    assert sum(calls) == result.queries.sum() + len(IMAGES)
    assert set(result.queries[~result.success]) == {51}


def test_a_patch_is_one_square_at_a_random_place_with_the_best_colours():
    def two(images):
        return linear(images)[:, :2]

    result = attacks.Patch(side=3)(two, IMAGES)
    changed, corners = (result.images != IMAGES).any(axis=1), set()
    slope = (WEIGHTS[1] - WEIGHTS[0]).reshape(3, 8, 8)
    for image, mask, label in zip(
        result.images, changed, LOGITS[:, :2].argmax(axis=1), strict=True
    ):
        top, left = np.argwhere(mask).min(axis=0)
        assert mask.sum() == mask[top : top + 3, left : left + 3].sum() == 9
        np.testing.assert_array_equal(image[:, mask], (slope > 0)[:, mask] != label)
        corners.add((top, left))
    assert {top for top, _ in corners} == {left for _, left in corners} == set(range(6))


@pytest.mark.parametrize("text", ["patch:side=9", "patch:area=1.5"])
def test_a_patch_larger_than_the_image_is_refused(text):
    with pytest.raises(InputError, match="larger than the image, 8 x 8"):
        read_attacks(text, 0).recipes[0].attack(linear, IMAGES)


def test_the_text_forms():
    wanted = read_attacks("apgd:4/255:loss=dlr:rivals=3,square:steps=99,momentum:mirror=true", 0)
    assert [recipe.attack for recipe in wanted.recipes] == [
        attacks.APGD(epsilon=4 / 255, loss="dlr", rivals=3),
        attacks.Square(steps=99),
        attacks.Momentum(mirror=True),
    ]
    with pytest.raises(InputError, match="'ce' or 'dlr', not 'hinge'"):
        read_attacks("apgd:loss=hinge", 0)
