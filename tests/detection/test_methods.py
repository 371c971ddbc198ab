"""What every method promises, a user's own among them."""

from dataclasses import dataclass

import material
import numpy as np
import onnxruntime
import pytest
import torch
from array_api_compat import array_namespace
from scipy.special import softmax

import scoreguard
from scoreguard import Detector, deploy
from scoreguard.detection.methods import METHODS
from scoreguard.errors import InputError


@dataclass(frozen=True)
class Spread:
    scale: float

    def __call__(self, logits):
        xp = array_namespace(logits)
        gaps = xp.max(logits[:, 0], axis=1, keepdims=True) - logits[:, 0]
        return xp.sum(xp.exp(-gaps / self.scale), axis=1, keepdims=True)


class Crowding(scoreguard.Method):
    name, features = "crowding", Spread

    def fit_features(self, logits, clean):
        return Spread(float(logits[clean, 0].std()) / 2)


def with_a_view(count, seed):
    """Under the view, a clean image's scores stay and an attacked one's go back."""
    clean, attacked = material.scores(count, seed)
    moved = clean + np.random.default_rng(seed).normal(0, 0.3, clean.shape)
    return np.stack([clean, moved], axis=1), np.stack([attacked, moved], axis=1)


CLEAN, ATTACKED = with_a_view(1000, 1)


@pytest.fixture(scope="module", params=list(METHODS))
def fitted(request):
    return Detector.fit(*with_a_view(400, 0), method=request.param, fpr=0.1)


def test_it_catches_easy_attacks_at_the_rate_asked_for(fitted):
    assert fitted.check(ATTACKED).flagged.mean() > 0.6
    assert fitted.check(CLEAN).flagged.mean() == pytest.approx(0.1, abs=0.06)
    np.testing.assert_array_equal(fitted.check(CLEAN).label, CLEAN[:, 0].argmax(axis=1))


def test_it_is_the_same_after_saving(fitted, tmp_path):
    fitted.save(tmp_path / "detector")
    again = scoreguard.load(tmp_path / "detector")
    assert again.check(ATTACKED).records() == fitted.check(ATTACKED).records()


def test_pytorch_agrees_and_has_gradients_and_nan_is_never_clean(fitted):
    rows = np.concatenate([CLEAN[:50], ATTACKED[:50]])[:, : fitted.passes]
    rows[0, -1, 3] = np.nan
    logits, expected = torch.tensor(rows, requires_grad=True), fitted.check(rows)
    score, _, flagged = deploy.DetectorModule(fitted)(logits)
    np.testing.assert_allclose(score.detach(), expected.score, atol=1e-3)
    assert flagged.tolist() == expected.flagged.tolist()
    assert (expected.flagged[0], expected.label[0]) == (True, -1)
    assert torch.autograd.grad(score[1:].sum(), logits)[0][1:].any()


def test_feature_squeezing_is_the_largest_change_of_the_softmax():
    rows = np.concatenate([ATTACKED, CLEAN[:, :1] / 2], axis=1)
    detector = Detector.fit(CLEAN[:, [0, 1, 1]], rows, method="feature-squeezing")
    shares = softmax(rows, axis=2)
    expected = np.abs(shares[:, 1:] - shares[:, :1]).sum(axis=2).max(axis=1)
    np.testing.assert_allclose(detector.check(rows).score, expected)
    with pytest.raises(InputError, match="at least one view"):
        Detector.fit(*material.scores(100), method="feature-squeezing")


@pytest.mark.parametrize("method", [Crowding, "feature-squeezing"])
def test_it_runs_from_images_to_the_report_and_onnx(method, mixed, tmp_path):
    images = material.digits()[0][:200]
    guard = scoreguard.fit(
        material.network(), images, method=method, attacks="ddn:steps=12", out=tmp_path
    )
    assert list(guard.metrics["methods"]) == ["margin", "paper", "views", guard.detector.method]
    assert f"{guard.detector.method} (yours)" in (tmp_path / "report.html").read_text()
    flagged = guard.check(mixed).flagged
    assert flagged[40:].mean() > flagged[:40].mean() + 0.4
    deploy.export(guard, tmp_path / "guard.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "guard.onnx")
    assert session.run(["flagged"], {"images": mixed})[0].tolist() == flagged.tolist()


def test_a_name_cannot_be_taken_twice():
    with pytest.raises(InputError, match="already"):
        type("Impostor", (scoreguard.Method,), {"name": "paper"})
