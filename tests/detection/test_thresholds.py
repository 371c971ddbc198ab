import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from scoreguard.detection.calibration import p_values, raised_for
from scoreguard.detection.evening import class_shifts

RNG = np.random.default_rng(0)


def test_real_differences_between_classes_are_taken_off():
    predicted, offsets = RNG.integers(4, size=8000), np.array([-1, 0, 0, 1, 0])
    shifts = class_shifts(RNG.normal(size=8000) + offsets[predicted], predicted, 5)
    np.testing.assert_allclose(shifts, offsets, atol=0.1)


def test_chance_differences_are_left_alone():
    shifts = [class_shifts(RNG.normal(size=500), np.arange(500) % 10, 10) for _ in range(20)]
    assert np.abs(shifts).mean() < 0.04  # Unshrunk, they would be 0.13.
    assert not class_shifts(np.arange(500.0), np.arange(500) // 10, 50).any()


@given(st.integers(0, 300), st.floats(-3, 3), st.sampled_from([0.01, 0.05, 0.2]))
def test_a_raised_threshold_holds_for_both_kinds(count, offset, fpr):
    rng = np.random.default_rng(count)
    clean, odd = np.sort(rng.normal(size=199)), np.sort(rng.normal(offset, 2, count))
    raised = raised_for(odd, clean)
    assert (np.diff(raised) >= 0).all()
    assert (raised >= clean).all()
    assert (p_values(odd, raised) <= fpr).sum() <= 1.4 * fpr * count
    if not count:
        assert raised == pytest.approx(clean)
