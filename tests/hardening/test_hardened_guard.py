"""A guard with a hardened copy, through each interface."""

import csv
import io
import json
import stat

import material
import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

import scoreguard
from scoreguard import attacks, deploy
from scoreguard.attacks import aimed
from scoreguard.attacks.opponent import Opponent
from scoreguard.errors import InputError, ModelError, WrongModelError

IMAGES, LABELS = (part[600:] for part in material.digits())
EPSILON = 24 / 255
QUICK = {"attacks": "fgsm,ddn:steps=8", "views": ["median"], "texture": False, "audit": False}


@pytest.fixture(scope="module")
def folder(files, tmp_path_factory):
    out = tmp_path_factory.mktemp("hardened")
    # Ten of the clean images are among the training images too.
    training = np.concatenate([material.training_digits(), material.digits()[0][:10]])
    options = {"harden": training, "harden_steps": 200, "harden_epsilon": EPSILON, **QUICK}
    scoreguard.fit(files.model, files.fit, out=out, **options)
    return out


@pytest.fixture(scope="module")
def hardened(folder, files):
    return scoreguard.load(folder / "detector.safetensors", files.model)


@pytest.fixture(scope="module")
def robust(hardened):
    """The trained copy, as a robust model that a user has: with its classes in another order."""
    network = hardened.observer.networks["copy"].model.runner.adapter.network
    turned = nn.Linear(10, 10, bias=False).requires_grad_(False)
    turned.weight.copy_(torch.eye(10).flip(0))
    return nn.Sequential(network, turned.to(hardened.runner.device)).eval()


@pytest.fixture(scope="module")
def attacked():
    result = attacks.PGD(epsilon=EPSILON)(material.network(), IMAGES, LABELS)
    return result.images[result.success], LABELS[result.success]


def test_the_copy_gives_the_label_back(hardened, attacked, folder):
    images, labels = attacked
    verdicts = hardened.check(images)
    assert len(labels) > 100
    assert (verdicts.recovered_label == labels).mean() > 0.7
    metrics = json.loads((folder / "metrics.json").read_text())
    assert metrics["gates"] == ["scores", "copy"]
    assert metrics["methods"]["views"]["attackers"]["white-box"]["recovered"]["rate"] > 0.75


def test_the_users_model_is_untouched(hardened):
    expected = material.logits_of(material.network(), IMAGES[:20])
    np.testing.assert_allclose(hardened.check(IMAGES[:20]).logits, expected, atol=1e-3)


def test_only_the_owner_can_read_a_file_with_a_copy(hardened, guard, folder, tmp_path):
    hardened.save(tmp_path / "with")
    guard.save(tmp_path / "without")
    (tmp_path / "usual").touch()
    paths = folder / "detector.safetensors", *(tmp_path / n for n in ("with", "without", "usual"))
    *private, plain, usual = (stat.S_IMODE(path.stat().st_mode) for path in paths)
    assert (private, plain) == ([0o600, 0o600], usual)


def test_no_image_that_trained_the_copy_calibrates_or_measures(hardened, folder, tmp_path):
    notices = json.loads((folder / "metrics.json").read_text())["notices"]
    assert "Left out 10 training images that are among the clean images too." in notices
    both = np.concatenate([material.training_digits()[:50], IMAGES[:60]])
    renewed = hardened.calibrate(material.write_pngs(tmp_path, both))
    assert len(renewed.detector.calibration) == 60
    assert (
        scoreguard.evaluate(renewed, np.concatenate([both, IMAGES[60:90]]), attacks="fgsm")[
            "images"
        ]["test"]
        == 30
    )


def test_a_report_without_a_copy_says_how_to_get_one(run, folder):
    assert "--harden" in (run / "report.html").read_text()
    assert "--harden" not in (folder / "report.html").read_text()


def test_the_command_line_prints_the_recovered_label(
    cli, hardened, folder, files, attacked, tmp_path
):
    material.write_pngs(tmp_path, attacked[0][:8])
    given = "check", folder / "detector.safetensors", tmp_path, "--model", files.model
    rows = csv.DictReader(io.StringIO(cli(*given, "--format", "csv").out))
    expected = hardened.check(attacked[0][:8]).recovered_label
    assert [int(row["recovered_label"]) for row in rows] == expected.tolist()


def test_the_module_has_gradients_through_the_copy(hardened, attacked):
    module, images = (
        deploy.GuardModule(hardened),
        torch.tensor(attacked[0][:40], requires_grad=True),
    )
    _, score, _, flagged = module(images)
    expected = hardened.check(attacked[0][:40])
    np.testing.assert_allclose(score.detach(), expected.score, atol=1e-2)
    (gradient,) = torch.autograd.grad(score.sum(), images)
    stepped = (images.detach() - gradient.sign() / 255).clamp(0, 1)
    copy = hardened.observer.networks["copy"]
    own = [
        copy(x.detach()).log_softmax(dim=1)[range(40), expected.label] for x in (images, stepped)
    ]
    assert (own[1] > own[0])[flagged].float().mean() > 0.8


def assert_exports(guard, images, path):
    deploy.export(guard, path)
    images = images.copy()
    images[0, 0, 0, 0] = np.nan
    names, expected = ["flagged", "recovered_label"], guard.check(images)
    flagged, recovered = onnxruntime.InferenceSession(path).run(names, {"images": images})
    np.testing.assert_array_equal(flagged, expected.flagged)
    np.testing.assert_array_equal(recovered, expected.recovered_label)
    assert recovered[0] == -1


def test_the_exported_graph_recovers_labels(hardened, mixed, tmp_path):
    assert_exports(hardened, mixed, tmp_path / "guard.onnx")


def test_the_copy_needs_the_layers_that_it_was_trained_in(folder):
    network = material.network()
    with pytest.raises(WrongModelError, match="other layers"):
        scoreguard.load(folder / "detector.safetensors", nn.Sequential(network))
    with pytest.raises(ModelError, match="PyTorch module"):
        scoreguard.load(folder / "detector.safetensors", lambda images: network(images.cpu()))


def test_a_robust_model_of_the_users_serves_a_remote_classifier(robust, attacked, tmp_path):
    network, names = material.network(), list("abcdefghij")
    remote = scoreguard.Classifier(
        lambda x: material.logits_of(network, np.asarray(x)), class_names=names
    )
    given = scoreguard.Classifier(robust, class_names=names[::-1])
    options = QUICK | {"attacks": "square:100/255:steps=40", "limit": 300}
    fitted = scoreguard.fit(remote, material.digits()[0][:600], hardened_model=given, **options)
    fitted.save(path := tmp_path / "detector")
    assert path.stat().st_size < 500_000
    verdicts = scoreguard.load(path, remote, hardened_model=robust).check(attacked[0])
    assert verdicts.records() == fitted.check(attacked[0]).records()
    assert verdicts.flagged.sum() > 100
    assert (verdicts.recovered_label == attacked[1])[verdicts.flagged].mean() > 0.9
    with pytest.raises(InputError, match="give it again with --hardened-model"):
        scoreguard.load(path, remote)
    with pytest.raises(WrongModelError, match=r"hardened model .* is not the one"):
        scoreguard.load(path, remote, hardened_model=material.network(1))
    with pytest.raises(InputError, match=r"hardened model .* agrees with the model on"):
        scoreguard.fit(network, IMAGES, hardened_model=robust, **options)


def test_two_onnx_models_export_as_one_graph(robust, mixed, tmp_path):
    paths = tmp_path / "model.onnx", tmp_path / "robust.onnx"
    for network, path in zip((material.network(), robust[0]), paths, strict=True):
        example, free = (torch.tensor(IMAGES[:2]),), [{0: "N"}]
        torch.onnx.export(network.cpu(), example, path, dynamic_shapes=free, verbose=False)
    guard = scoreguard.fit(paths[0], IMAGES[100:400], hardened_model=paths[1], **QUICK)
    assert "copy" in guard.detector.gates
    assert_exports(guard, mixed, tmp_path / "guard.onnx")


@pytest.mark.parametrize("kind", [aimed.Aimed, aimed.Restart, aimed.ScoreDescent])
def test_each_aimed_attack_passes_every_gate_as_its_target(hardened, kind):
    opponent = Opponent.of(hardened, hardened.observer.pixels(hardened.runner, IMAGES))
    images, labels = (torch.tensor(a[:16], device=hardened.runner.device) for a in (IMAGES, LABELS))
    targets = opponent.rivals(images, labels, 1)[0].cpu().numpy()
    attack = kind(epsilon=80 / 255, opponent=opponent, steps=40)
    found = attack(hardened.classifier, IMAGES[:16], LABELS[:16], targets=targets).images
    verdicts = hardened.check(found)
    assert np.abs(found - IMAGES[:16]).max() <= 80 / 255 + 1e-6
    assert (~verdicts.flagged & (verdicts.label == targets)).mean() > 0.6


def test_the_copy_makes_the_attacker_who_knows_it_pay(hardened):
    options = {"epsilons": [EPSILON, 0.5], "limit": 30, "steps": 20, "harden_steps": 20}
    similar = material.network(1)
    result = scoreguard.audit(hardened, IMAGES[:150], LABELS[:150], surrogates=similar, **options)
    small, large = ({k: v["rate"] for k, v in b["attackers"].items()} for b in result["budgets"])
    assert small["full_knowledge"] < 0.6 * small["undefended"]
    assert large["transfer"] <= large["own_detector"] <= large["full_knowledge"] == 1


def test_the_attackers_copy_needs_images(hardened):
    with pytest.raises(InputError, match="at least 16 training images, and there are 1"):
        scoreguard.audit(hardened, IMAGES[:150], harden=IMAGES[[0] * 20], limit=1)
