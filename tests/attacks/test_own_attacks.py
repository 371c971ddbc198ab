"""A user's attacks, and other libraries', through `fit`."""

from dataclasses import dataclass

import foolbox
import material
import numpy as np
import pytest
import torch

import scoreguard
from scoreguard import attacks
from scoreguard.attacks.registry import read_attacks
from scoreguard.errors import InputError, OutputError
from scoreguard.scores.table import ScoreTable

IMAGES, LABELS = (part[:100] for part in material.digits())


def attacked_rows(attack, out):
    scoreguard.fit(
        material.network(), IMAGES, LABELS, attacks=[attack], views="median", audit=False, out=out
    )
    table = ScoreTable.read(out / "scores.parquet")
    return table[table.is_attacked]


@dataclass(frozen=True, kw_only=True)
class Blend(attacks.Attack):
    towards: tuple = (0.0,)

    def start(self, target, search):
        images = search.originals
        return search.finished(0.2 * images + 0.8 * images.new_tensor(self.towards), 0)


def test_a_new_attack_is_rounded_and_rechecked(tmp_path):
    rows = attacked_rows(Blend(towards=tuple(np.linspace(0, 1, 16).tolist())), tmp_path)
    blended = np.rint(255 * (0.2 * IMAGES + 0.8 * np.linspace(0, 1, 16, dtype="f4"))) / 255
    expected = material.logits_of(material.network(), blended[rows.source])
    assert set(rows.attack) == {"Blend"}
    np.testing.assert_allclose(rows.logits[:, 0], expected, atol=0.02)
    np.testing.assert_array_equal(rows.success, expected.argmax(axis=1) != LABELS[rows.source])


def test_a_subclass_is_not_replaced_by_its_parent(tmp_path):
    class Gentle(attacks.PGD):
        def _project(self, change):
            return change.clamp(-self.epsilon / 2, self.epsilon / 2)

    rows = attacked_rows(Gentle(epsilon=100 / 255), tmp_path)
    assert (set(rows.attack), round(255 * rows.linf.max())) == ({"Gentle"}, 50)


def test_foolbox_deepfool_needs_no_budget_and_survives_rounding(tmp_path):
    rows = attacked_rows(foolbox.attacks.L2DeepFoolAttack(steps=20), tmp_path)
    closest = attacks.DDN()(material.network(), IMAGES[rows.source]).norm
    assert rows.success.mean() > 0.95
    assert 0.95 < np.median(rows.l2 / closest) < 1.4


def test_an_art_attack_keeps_its_own_budget(tmp_path):
    rows = attacked_rows(material.art_attack(), tmp_path)
    assert rows.success.mean() > 0.6
    assert round(255 * rows.linf.max()) == 40


def test_a_function_that_claims_too_much_is_not_believed():
    def overshoot(model, images, labels):
        images[0] = torch.nan
        images[1:] = 1 - images[1:]
        return images

    loose, bounded = (
        attacks.Foreign(overshoot, epsilon=e)(material.network(), IMAGES[:20])
        for e in (None, 1 / 255)
    )
    np.testing.assert_array_equal(loose.images[0], IMAGES[0])
    assert loose.success[1:].mean() > 0.5
    assert not loose.success[0]
    assert bounded.success.mean() < 0.2


@pytest.mark.parametrize(
    ("attack", "cause"),
    [
        (foolbox.attacks.LinfPGD(), "needs a budget"),
        (lambda model, images, labels: 255 * images, "same shape, in"),
        (lambda model, images: images, "failed .TypeError"),
        (3, "is no attack"),
    ],
)
def test_a_bad_attack_is_refused_with_its_cause(attack, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        attacked_rows(attack, tmp_path)


def test_shards_of_an_edited_function_are_not_resumed(tmp_path):
    def attack(model, images, labels):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        attacked_rows(attack, tmp_path)

    def attack(model, images, labels):
        return 1 - images

    with pytest.raises(OutputError, match="another attacks"):
        attacked_rows(attack, tmp_path)


def test_a_decorated_function_is_an_attack_and_not_a_builder():
    def wrapper(*arguments, **keywords):
        return 1 - arguments[1]

    (recipe,) = read_attacks(wrapper, seed=0).recipes
    images = material.digits()[0][:3]
    np.testing.assert_allclose(
        recipe.attack(material.network(), images).images, 1 - images, atol=1e-6
    )
