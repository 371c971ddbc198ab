"""What every view promises, and each one against another library or a closed form."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage

from scoreguard.views import LIBRARY, Observer, View

RNG = np.random.default_rng(0)
PICTURE = RNG.integers(256, size=(32, 48)) / 255
FAINT = 0.5 + RNG.choice([-1, 1], (3, 32, 32)) / 255


def viewed(name, picture):
    pixels = torch.tensor(picture).float().reshape(1, -1, *picture.shape[-2:])
    return View(name)(pixels).numpy().reshape(picture.shape)


@settings(max_examples=8)
@pytest.mark.parametrize("name", LIBRARY)
@given(st.sampled_from([1, 3]), st.integers(1, 80), st.integers(1, 80))
def test_the_contract(name, channels, height, width):
    """The same shape and range, flat stays flat, batch mates do not matter, gradients pass."""
    images = torch.ones(2, channels, height, width) * 0.4
    images[1] = 0.2 + 0.6 * torch.rand(images.shape[1:], generator=torch.Generator().manual_seed(0))
    before, both = images.clone(), View(name)(images.requires_grad_())
    assert both.shape == images.shape
    assert torch.equal(images, before)
    assert 0 <= both.min() <= both.max() <= 1
    torch.testing.assert_close(both[0], before[0], atol=0.015 if "bits" in name else 1e-4, rtol=0)
    torch.testing.assert_close(both[1:], View(name)(before[1:]), atol=1e-4, rtol=0)
    (gradient,) = torch.autograd.grad(both.sum(), images)
    assert gradient.isfinite().all()
    assert gradient.any()


def test_mirror_blur_and_median_equal_scipy():
    ranks = [ndimage.rank_filter(PICTURE, rank, 2, mode="nearest") for rank in (1, 2)]
    expected = {
        "mirror": np.fliplr(ndimage.shift(PICTURE, 1, order=0, mode="nearest")),
        "blur": ndimage.convolve(PICTURE, np.outer([1, 2, 1], [1, 2, 1]) / 16, mode="nearest"),
        "median": np.mean(ranks, axis=0),
    }
    for name, picture in expected.items():
        np.testing.assert_allclose(viewed(name, PICTURE), picture, atol=1e-6, err_msg=name)


def test_zoom_equals_pillow():
    centre = Image.fromarray(PICTURE.astype(np.float32)).crop((3, 2, 45, 30))
    expected = centre.resize((48, 32), Image.Resampling.BILINEAR)
    np.testing.assert_allclose(viewed("zoom", PICTURE), expected, atol=1e-5)


@pytest.mark.parametrize(("name", "count"), [("four-bits", 16), ("five-bits", 32)])
def test_fewer_bits_leave_so_many_levels(name, count):
    assert len(np.unique(viewed(name, PICTURE))) == count
    assert np.abs(viewed(name, PICTURE) - PICTURE).max() <= 0.5 / (count - 1)


@pytest.mark.parametrize("name", [name for name in LIBRARY if "reverse" in name])
def test_reversing_turns_a_faint_perturbation_around_and_keeps_an_edge(name):
    flip = slice(None, None, -1 if "mirror" in name else 1)
    after = viewed(name, FAINT)[..., flip]
    assert np.corrcoef(after.ravel(), FAINT.ravel())[0, 1] < -0.5
    edge = np.broadcast_to(np.where(np.arange(32) < 16, 0.1, 0.9), (3, 32, 32)).copy()
    assert np.abs(viewed(name, edge)[..., flip] - edge).max() < 0.06


def test_non_local_means_equals_its_definition():
    picture, (y, x) = 0.5 + PICTURE / 50, (12, 20)
    places = [(i, j) for i in range(y - 6, y + 7) for j in range(x - 6, x + 7)]
    patches = np.array([picture[i - 1 : i + 2, j - 1 : j + 2] for i, j in places])
    gaps = ((patches - picture[y - 1 : y + 2, x - 1 : x + 2]) ** 2).mean(axis=(1, 2))
    expected = np.average(patches[:, 1, 1], weights=np.exp(-gaps * (255 / 2) ** 2))
    assert viewed("non-local-means-2", picture)[y, x] == pytest.approx(expected, abs=1e-6)


def test_each_image_keeps_its_own_views_in_one_batch():
    calls, images = [], torch.tensor([0.1, 0.2, 0.3]).view(3, 1, 1, 1)
    views = [View("double", lambda x: 2 * x), View("invert", lambda x: 1 - x)]
    logits, _ = Observer(views)(lambda x: calls.append(len(x)) or x.flatten(1), images)
    assert calls == [9]
    np.testing.assert_allclose(
        logits[..., 0], [[0.1, 0.2, 0.9], [0.2, 0.4, 0.8], [0.3, 0.6, 0.7]], atol=1e-6
    )


def test_non_local_means_keeps_every_flat_colour_and_removes_faint_noise():
    generator = torch.Generator().manual_seed(0)
    flat = torch.rand(50, 3, 1, 1, generator=generator).pow(3).expand(-1, -1, 16, 16)
    smooth = LIBRARY["non-local-means-4"]
    np.testing.assert_allclose(smooth(flat), flat, atol=1e-4)
    noise = torch.randn(flat.shape, generator=generator) / 255
    assert (smooth(0.5 + noise) - 0.5).std() < noise.std() / 3
