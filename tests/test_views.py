import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from scoreguard.views import LIBRARY, logits_under


@settings(max_examples=12)
@pytest.mark.parametrize("name", LIBRARY)
@given(st.sampled_from([1, 3]), st.integers(1, 80), st.integers(1, 80))
def test_a_view_keeps_the_shape_and_a_flat_image_and_passes_gradients(
    name, channels, height, width
):
    images = torch.full((2, channels, height, width), 12 / 31)
    images[1] = torch.rand(images.shape[1:], generator=torch.Generator().manual_seed(0))
    viewed = LIBRARY[name](images.requires_grad_())
    assert viewed.shape == images.shape
    torch.testing.assert_close(viewed[0], images[0], atol=1e-4, rtol=0)
    (gradient,) = torch.autograd.grad(viewed.sum(), images)
    assert gradient.isfinite().all()
    assert gradient.any()


def test_all_views_go_through_the_model_in_one_batch():
    calls, images = [], torch.rand(3, 1, 4, 4)
    logits = logits_under(
        ["blur", "median"], lambda x: calls.append(len(x)) or x.flatten(1), images
    )
    assert calls == [9]
    torch.testing.assert_close(logits[:, 0], images.flatten(1))
    torch.testing.assert_close(logits[:, 2], LIBRARY["median"](images).flatten(1))
