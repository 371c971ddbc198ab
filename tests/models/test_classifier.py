"""Models as people bring them."""

import copy
from types import SimpleNamespace

import material
import numpy as np
import pytest
import torch
from torch import nn

import scoreguard
from scoreguard import Classifier, attacks
from scoreguard.errors import InputError, ModelError, WrongModelError
from scoreguard.images.sources import open_images

IMAGES = material.digits()[0][:24]
LOGITS = material.logits_of(material.network(), IMAGES)
ATTACK = attacks.DDN(steps=20)
QUICK = {"attacks": "ddn:steps=8", "views": ["median"], "audit": False}


class Then(nn.Module):
    def __init__(self, after):
        super().__init__()
        self.network, self.after = material.network(), after

    def forward(self, images):
        return self.after(self.network(images))


def runner(model, images=IMAGES, **options):
    return Classifier(model, **options).runner_for(open_images(images))


def test_a_network_with_large_maps_gets_smaller_batches():
    def batch_size(width):
        layers = nn.Conv2d(1, width, 1), nn.Conv2d(width, 10, 1), nn.AdaptiveAvgPool2d(1)
        return runner(nn.Sequential(*layers, nn.Flatten()), device="cpu").batch_size

    assert batch_size(2048) < batch_size(8) / 2


def test_a_module_in_training_mode_is_read_in_eval_mode_and_left_as_it_was():
    model = nn.Sequential(material.network(), nn.Dropout(0.5)).train()
    model(torch.tensor(IMAGES)).sum().backward()
    before, gradients = copy.deepcopy(model), [p.grad.clone() for p in model.parameters()]
    np.testing.assert_allclose(
        Classifier(model)(IMAGES),
        material.logits_of(copy.deepcopy(model).eval(), IMAGES),
        atol=1e-4,
    )
    ATTACK(model, IMAGES)
    assert all(module.training for module in model.modules())
    torch.testing.assert_close(
        model.state_dict(), before.state_dict(), rtol=0, atol=0, check_stride=True
    )
    for parameter, gradient in zip(model.parameters(), gradients, strict=True):
        assert parameter.requires_grad
        assert torch.equal(parameter.grad, gradient)


@pytest.mark.parametrize(
    "context",
    [
        torch.no_grad,
        torch.inference_mode,
        lambda: torch.autocast("cpu"),
        lambda: torch.device("meta"),
    ],
)
def test_the_callers_context_changes_nothing(context, guard):
    model = material.network()
    expected, verdicts = ATTACK(model, IMAGES), guard.check(IMAGES)
    with context():
        np.testing.assert_array_equal(ATTACK(model, IMAGES).images, expected.images)
        np.testing.assert_array_equal(guard.check(IMAGES).score, verdicts.score)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda z: (z,),
        lambda z: (z[:, :, None] * z[:, None], z),
        lambda z: {"hidden": 2 * z, "logits": z},
        lambda z: SimpleNamespace(logits=z),
    ],
)
def test_logits_are_unwrapped(wrap):
    np.testing.assert_allclose(Classifier(Then(wrap))(IMAGES), LOGITS, atol=1e-4)


def test_an_ambiguous_output_is_refused_by_name():
    with pytest.raises(ModelError, match=r"ambiguous \(main .*, aux "):
        runner(Then(lambda z: {"main": z, "aux": 2 * z}))


@pytest.mark.parametrize(
    ("after", "kind"),
    [
        (lambda z: z.softmax(dim=1), "probabilities"),
        (lambda z: (30 * z).softmax(dim=1), "probabilities"),
        (lambda z: z.log_softmax(dim=1), "log-probabilities"),
        (lambda z: 1e4 * z, "logits"),
        (lambda z: 1e-4 * z, "logits"),
        (lambda z: z + 1000, "logits"),
    ],
)
def test_attacks_and_detection_stay_strong_whatever_the_output(after, kind, mixed):
    model = Classifier(Then(after))
    result, plain = ATTACK(model, IMAGES), ATTACK(material.network(), IMAGES)
    assert result.success.all()
    assert np.median(result.norm) < 1.1 * np.median(plain.norm)
    guard = scoreguard.fit(model, material.digits()[0][:200], **QUICK)
    verdicts = guard.check(mixed)
    assert guard.detector.provenance.output == kind
    assert np.isfinite(verdicts.score).all()
    assert verdicts.flagged[40:].mean() > 0.8
    assert verdicts.flagged[:40].mean() < 0.25


def parity(logits):
    return logits[:, 1::2].amax(dim=1) - logits[:, ::2].amax(dim=1)


@pytest.mark.parametrize(
    "after",
    [
        lambda z: parity(z).sigmoid(),
        lambda z: parity(z).sigmoid()[:, None],
        lambda z: torch.stack([-parity(z), parity(z)], dim=1),
        lambda z: nn.functional.pad(z, (0, 20_990), value=-20),
    ],
    ids=["sigmoid", "sigmoid column", "two classes", "21,000 classes"],
)
def test_any_number_of_outputs(after):
    guard = scoreguard.fit(Then(after), material.digits()[0][:120], **QUICK)
    np.testing.assert_array_equal(guard.check(IMAGES).label % 2, LOGITS.argmax(axis=1) % 2)
    assert guard.metrics["methods"]["views"]["detection_rate"]["rate"] > 0.7


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_half_precision_model_is_attacked_in_float32(dtype):
    model = material.network().to(dtype)
    result = ATTACK(model, IMAGES)
    assert result.images.dtype == np.float32
    assert result.success.all()
    assert (
        model(torch.tensor(result.images).to(dtype)).argmax(dim=1).numpy() != LOGITS.argmax(axis=1)
    ).all()
    assert next(model.parameters()).dtype == dtype


def test_normalisation_is_saved_with_the_detector(tmp_path):
    network = material.network()

    def model(normalised):
        return network(normalised * 0.25 + 0.5)

    guard = scoreguard.fit(
        Classifier(model, mean=0.5, std=0.25), material.digits()[0][:100], **QUICK
    )
    guard.save(tmp_path / "detector")
    np.testing.assert_allclose(
        scoreguard.load(tmp_path / "detector", model).check(IMAGES).logits, LOGITS, atol=1e-4
    )


def test_an_unsteady_model_is_refused():
    with pytest.raises(ModelError, match="different scores for the same input"):
        runner(Then(lambda z: nn.functional.dropout(z, 0.2, training=True)))
    with pytest.raises(ModelError, match="others in its batch"):
        runner(Then(lambda z: z - z.mean(dim=0)))


def test_another_model_is_refused(run):
    tuned = material.network()
    with torch.no_grad():
        tuned[-1].weight += 0.1 * tuned[-1].weight.std() * torch.randn(tuned[-1].weight.shape)
    for model in (material.network(seed=1), tuned, Then(lambda z: z[:, :9])):
        with pytest.raises(WrongModelError, match="not the model"):
            scoreguard.load(run / "detector.safetensors", model)


def test_the_fast_path_stands_down_where_it_would_change_the_scores():
    class Branch(nn.Module):
        def __init__(self):
            super().__init__()
            self.network = material.network()

        def forward(self, images):  # The convolution's output is used before its batch norm too.
            maps = self.network[0](images)
            return self.network[2:](self.network[1](maps) + maps)

    assert runner(material.network()).is_accelerated
    assert not runner(Branch()).is_accelerated
    np.testing.assert_allclose(
        Classifier(Branch())(IMAGES), material.logits_of(Branch(), IMAGES), atol=1e-5
    )


def test_the_fast_path_equals_a_resnet_with_tiny_maps():
    from torchvision.models import resnet18

    model, images = resnet18(num_classes=10).eval(), np.repeat(IMAGES, 3, axis=1)
    quick = runner(model, images)
    assert quick.is_accelerated
    np.testing.assert_allclose(
        quick.logits(torch.tensor(images, device=quick.device)).cpu(),
        material.logits_of(model, images),
        atol=1e-5,
    )


def test_a_missing_device_is_named():
    with pytest.raises(InputError, match="cuda:99"):
        Classifier(material.network(), device="cuda:99")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_gives_the_verdicts_of_the_cpu(run, mixed):
    on = [
        scoreguard.load(run / "detector.safetensors", Classifier(material.network(), device=d))
        for d in ("cpu", "cuda")
    ]
    np.testing.assert_allclose(*(guard.check(mixed).score for guard in on), atol=1e-2)
    assert ATTACK(on[1].classifier, IMAGES).success.all()


class Keyword(Then):
    def forward(self, *, pixel_values):
        return super().forward(pixel_values)


class TextFirst(Then):
    def forward(self, input_ids=None, pixel_values=None):
        return super().forward(pixel_values)


@pytest.mark.parametrize("kind", [Then, Keyword, TextFirst])
@pytest.mark.parametrize("count", [1, 3])
def test_a_final_squeeze_and_a_keyword_work_on_one_image_too(kind, count):
    model = Classifier(kind(torch.squeeze))
    np.testing.assert_allclose(model(IMAGES[:count]), LOGITS[:count], atol=1e-4)
    assert ATTACK(model, IMAGES[:count]).success.all()
    single = Classifier(kind(lambda z: parity(z).squeeze()))(IMAGES[:count])
    np.testing.assert_array_equal(single.argmax(axis=1), LOGITS[:count].argmax(axis=1) % 2)


@pytest.mark.parametrize(
    "model",
    [
        Then(torch.sigmoid),
        Then(lambda z: (z / 100).sigmoid()),
        lambda x: 1 / (1 + np.exp(-material.logits_of(material.network(), x))),
    ],
    ids=["sigmoid", "faint", "numpy"],
)
def test_independent_sigmoids_are_refused_by_name(model):
    with pytest.raises(ModelError, match="multi-label"):
        runner(model)


def test_size_is_blamed_only_where_it_is_the_cause():
    with pytest.raises(ModelError, match="--size"):
        runner(material.network(), np.zeros((2, 1, 40, 40), "uint8"))
    with pytest.raises(ModelError, match="ZeroDivisionError") as failure:
        runner(Then(lambda z: 1 / 0))
    assert "--size" not in str(failure.value)


def test_a_model_that_fails_on_the_chosen_device_runs_on_the_cpu(monkeypatch, capsys):
    class CpuOnly(Then):
        def to(self, device):
            if device.type != "cpu":
                raise NotImplementedError("no kernel for this device")
            return self

    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    np.testing.assert_allclose(Classifier(CpuOnly(lambda z: z))(IMAGES), LOGITS, atol=1e-4)
    assert "runs on the CPU" in capsys.readouterr().err


@pytest.mark.parametrize(
    "setting",
    [
        "pass",
        "torch.set_float32_matmul_precision('medium')",
        "torch.backends.cuda.matmul.fp32_precision = 'tf32'",
        "torch.backends.fp32_precision = 'tf32'",
    ],
)
def test_reduced_precision_is_off_within_and_as_it_was_after(setting):
    code = f"""
import torch
from scoreguard.models.context import neutral
torch.cuda.is_available = lambda: True
b = torch.backends
owners = b.cudnn.conv, b.cudnn.rnn, b.cuda.matmul, b.mkldnn.matmul
flags = lambda: [owner.fp32_precision for owner in owners]
{setting}
before = flags()
with neutral():
    assert flags() == ["ieee"] * 4
    for _ in range(2):  # What torch.export does, and what raises on mixed settings.
        b.cudnn.set_flags(*b.cudnn.set_flags(False))
    print(b.cudnn.allow_tf32, b.cuda.matmul.allow_tf32)
assert flags() == before
"""
    assert material.python(code).split() == ["False", "False"]


def test_class_names_may_be_numbers():
    names = Classifier(material.network(), class_names=range(10, 20)).inputs.class_names
    assert (names[0], names[-1]) == ("10", "19")
