"""Knowing a picture again, in a history that is bounded."""

import material
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from scoreguard.detection.likeness import Likeness
from scoreguard.images import harmless, signatures
from scoreguard.monitor.entries import Glimpse, noted
from scoreguard.monitor.history import History
from scoreguard.monitor.index import WINDOW

SCENES = material.scenes(600)
CHANGES = {
    "noise": lambda image, rng: harmless.change("strong-noise", image, rng),
    "shift and brightness": harmless.another_shot,
    "JPEG": lambda image, rng: harmless.compressed(image, 50),
    "mirror": lambda image, rng: image[:, :, ::-1].copy(),
    "enlarged": lambda image, rng: image.repeat(3, 1).repeat(2, 2),
}


def entries(images, caller="one", now=0.0):
    return noted([Glimpse().add(image) for image in images], [caller] * len(images), False, now)


@pytest.mark.parametrize("change", CHANGES.values(), ids=list(CHANGES))
def test_a_changed_copy_is_nearer_than_any_stranger(change):
    history, rng = History(1000, 60), np.random.default_rng(0)
    strangers = history.compare(entries(SCENES), 0).anyones
    copies = history.compare(entries([change(each, rng) for each in SCENES[:100]], "two"), 0)
    assert copies.anyones.min() > strangers.max() + 0.1
    assert (copies.own < 0.8).all()


def test_the_chance_of_a_match_holds_far_past_the_pairs_that_calibrate_it():
    few, many = (signatures.miniatures(material.scenes(n, n)) for n in (200, 3000))
    likeness = Likeness.of(signatures.nearest_others(few), 199)
    chances = 2999 * likeness.chance(signatures.nearest_others(many, 300))
    assert 0 < (chances <= 0.3).mean() <= 0.3
    assert (chances <= 0.01).mean() <= 0.01


def test_a_power_law_is_recovered():
    distances = np.random.default_rng(0).random((20_000, 50)).min(axis=1) ** (1 / 6)
    likeness = Likeness.of(1 - distances, 50)
    assert likeness.power == pytest.approx(0.75 * 6, rel=0.05)
    assert likeness.share == pytest.approx(likeness.distance**6, rel=0.05)


def test_old_entries_are_found_in_the_graphs_until_they_are_too_many():
    history, rng = History(2 * WINDOW, 60), np.random.default_rng(0)
    history.extend(entries(SCENES[:50])[0], 0)
    filling = np.resize(entries(SCENES[50:], "others")[0], WINDOW + 500)
    filling["key"] = rng.integers(-100, 100, filling["key"].shape)
    history.extend(filling, 0)
    assert (history.compare(entries(SCENES[:25], "two"), 0).is_known).mean() > 0.9
    assert history.compare(entries(0 * SCENES[:1]), 0).anyones < 0.1
    for _ in range(3):
        history.extend(filling, 0)
    assert not history.compare(entries(SCENES[25:50], "two"), 0).is_known.any()
    assert len(history) == 2 * WINDOW
    assert sum(map(len, history._index._graphs)) <= 3 * WINDOW


def test_what_is_too_old_is_erased():
    history = History(100, 60)
    history.compare(entries(SCENES[:5]), 0)
    assert history.compare(entries(SCENES[:1], now=59), 59).is_retry.all()
    assert not history.compare(entries(SCENES[1:2], now=61), 61).is_known.any()
    history.expire(200)
    assert not any(history._entries.tobytes())
    assert not history._index._window.any()
    assert not history._latest


@settings(max_examples=25)
@given(st.lists(st.integers(0, 11), min_size=1, max_size=40), st.integers(1, 9), st.integers(1, 20))
def test_the_history_is_the_last_queries_however_they_are_batched(scenes, size, most):
    history, images = History(most, 60), SCENES[scenes]
    parts = [history.compare(entries(images[i : i + size]), 0) for i in range(0, len(scenes), size)]
    expected = [scene in scenes[max(i - most, 0) : i] for i, scene in enumerate(scenes)]
    assert np.concatenate([part.is_retry for part in parts]).tolist() == expected


def test_a_flat_picture_matches_nothing_but_itself():
    flat = np.full((3, 1, 32, 32), 0.5, np.float32) + np.float32([0, 0.1, 0])[:, None, None, None]
    found = History(10, 60).compare(entries(flat), 0)
    assert found.is_known.tolist() == [False, False, True]
    assert found.anyones.max() < 0.1


def test_a_shift_by_part_of_a_miniatures_pixel_is_matched():
    large = material.scenes(20, side=136)
    first, second = (signatures.miniatures(large[..., k : k + 128, k : k + 128]) for k in (0, 2))
    assert signatures.similarities(second, signatures.patches(first)[:, None]).mean() > 0.95
