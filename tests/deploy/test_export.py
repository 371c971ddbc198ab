import material
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from scipy.special import softmax

import scoreguard
from scoreguard import deploy
from scoreguard.deploy import onnx_export
from scoreguard.errors import InputError, ModelError, OutputError
from scoreguard.views import LIBRARY


def outputs(path, inputs):
    session = onnxruntime.InferenceSession(path)
    values = session.run(None, {session.get_inputs()[0].name: inputs})
    return dict(zip((output.name for output in session.get_outputs()), values, strict=True))


def assert_like(found, expected, p_tolerance=0.02):
    np.testing.assert_array_equal(found["flagged"], expected.flagged)
    np.testing.assert_allclose(found["score"], expected.score, atol=2e-3)
    np.testing.assert_allclose(found["p_value"], expected.p_value, atol=p_tolerance)


@pytest.fixture(scope="module")
def exported(guard, tmp_path_factory):
    deploy.export(guard, path := tmp_path_factory.mktemp("export") / "guard.onnx")
    return path


def test_the_module_equals_check_and_stays_in_eval_mode(guard, mixed):
    module = torch.nn.Sequential(deploy.GuardModule(guard)).train()
    assert_like(module(torch.tensor(mixed))._asdict(), guard.check(mixed))
    with pytest.raises(InputError, match=r"shaped \(N, 1, 16, 16\)"):
        module(torch.zeros(1, 1, 8, 8))


@pytest.mark.parametrize("count", [1, 80])
def test_the_graph_equals_check(exported, guard, mixed, count):
    found, expected = outputs(exported, mixed[:count]), guard.check(mixed[:count])
    assert list(found) == ["logits", "score", "p_value", "flagged", "recovered_label", "reason"]
    assert (found["recovered_label"] == found["logits"].argmax(axis=1))[~found["flagged"]].all()
    np.testing.assert_allclose(found["logits"], expected.logits, atol=1e-4)
    assert [deploy.REASONS[code] for code in found["reason"]] == expected.reason.tolist()
    assert_like(found, expected)


def test_the_graph_is_standard_and_names_no_local_path(exported, guard):
    assert {node.domain for node in onnx.load(exported).graph.node} == {""}
    assert b".py" not in exported.read_bytes()
    with pytest.raises(OutputError):
        deploy.export(guard, exported)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 255])
def test_an_image_that_cannot_be_judged_is_flagged(exported, guard, mixed, value):
    images = mixed[[guard.check(mixed).score.argmin()] * 2]
    images[0, 0, 5, 5] = value
    assert outputs(exported, images)["flagged"].tolist() == [True, False]


@pytest.mark.parametrize("views", [list(LIBRARY)[start::3] for start in range(3)])
def test_every_view_exports(views, tmp_path):
    def colour(images):
        return np.concatenate([images, images**2, images.round()], axis=1)

    model = torch.nn.Sequential(
        torch.nn.Conv2d(3, 1, 1, bias=False), material.network(), torch.nn.Softmax(1)
    )
    torch.nn.init.constant_(model[0].weight, 1 / 3)
    images = colour(material.digits()[0][:140])
    options = {"attacks": "fgsm", "audit": False, "texture": "median" in views}
    guard = scoreguard.fit(model, images[:100], views=views, **options)
    deploy.export(guard, tmp_path / "guard.onnx")
    one_rank = 1.001 / (1 + len(guard.detector.calibration))
    assert_like(outputs(tmp_path / "guard.onnx", images[100:]), guard.check(images[100:]), one_rank)


@pytest.mark.parametrize(
    ("method", "squash"), [("margin", False), ("paper", False), ("views", True)]
)
def test_a_detector_exports_without_a_model(cli, tmp_path, method, squash):
    parts = [*material.scores(200), np.concatenate(material.scores(50, seed=1))]
    clean, attacked, new = ((softmax(p, axis=1) if squash else p).astype(np.float32) for p in parts)
    detector = scoreguard.Detector.fit(clean, attacked, method)
    detector.save(tmp_path / "detector")
    assert cli("export", tmp_path / "detector", "--out", tmp_path / "detector.onnx").status == 0
    assert_like(outputs(tmp_path / "detector.onnx", new), detector.check(new))


def test_a_graph_that_disagrees_is_not_written(detector, tmp_path, monkeypatch):
    other = scoreguard.Detector.fit(*material.scores(100, seed=9), "margin")
    monkeypatch.setattr(onnx_export, "DetectorModule", lambda _: deploy.DetectorModule(other))
    with pytest.raises(ModelError, match="disagrees with check"):
        deploy.export(detector, tmp_path / "detector.onnx")
    assert not list(tmp_path.iterdir())


def test_views_cannot_be_exported_without_the_model(guard, tmp_path):
    with pytest.raises(InputError, match="--model"):
        deploy.export(guard.detector, tmp_path / "detector.onnx")


def test_an_onnx_model_of_an_older_opset_is_spliced_in(run, guard, mixed, tmp_path):
    layout = {"input_names": ["x"], "dynamic_axes": {"x": {0: "N"}}, "opset_version": 13}
    torch.onnx.export(
        material.network(), (torch.tensor(mixed),), tmp_path / "model.onnx", dynamo=False, **layout
    )
    deploy.export(
        scoreguard.load(run / "detector.safetensors", tmp_path / "model.onnx"),
        tmp_path / "guard.onnx",
    )
    onnx.checker.check_model(tmp_path / "guard.onnx")
    assert_like(outputs(tmp_path / "guard.onnx", mixed), guard.check(mixed))


def test_a_detector_of_format_1_exports(tmp_path):
    stored, images = material.ROOT / "tests/stored/1", material.digits()[0][:50]
    guard = scoreguard.load(stored / "detector.safetensors", f"{stored}/model.py:build")
    deploy.export(guard, tmp_path / "guard.onnx")
    assert_like(outputs(tmp_path / "guard.onnx", images), guard.check(images))


def test_the_graph_flags_an_image_whose_p_value_equals_the_rate(detector, tmp_path):
    scores = material.scores(3000, seed=4)[0].astype(np.float32)
    deploy.export(detector, tmp_path / "detector.onnx")
    verdicts = detector.check(scores)
    on_the_line = verdicts.p_value == detector.fpr
    assert on_the_line.sum() > 3
    assert outputs(tmp_path / "detector.onnx", scores)["flagged"][on_the_line].all()
