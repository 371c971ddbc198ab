import material
import numpy as np
import onnxruntime
import pytest
import torch
from scipy import ndimage

import scoreguard
from scoreguard.errors import InputError
from scoreguard.scores.table import ScoreTable

IMAGES = material.digits()[0]
QUICK = {"attacks": "ddn:steps=12", "audit": False}


def soften(images):
    return torch.nn.functional.avg_pool2d(images, 3, 1, 1, count_include_pad=False)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    out = tmp_path_factory.mktemp("own-view")
    scoreguard.fit(material.network(), IMAGES[:200], views=["median", soften], out=out, **QUICK)
    return out


def test_the_table_holds_the_scores_under_the_function(folder):
    table = ScoreTable.read(folder / "scores.parquet")
    expected = material.logits_of(material.network(), soften(torch.tensor(IMAGES[:200])))
    np.testing.assert_allclose(table.logits[table.is_clean, 2], expected, atol=1e-4)


def test_it_is_known_again_by_what_it_does_and_exports(folder, mixed, tmp_path):
    path = folder / "detector.safetensors"
    guard = scoreguard.load(path, material.network(), views=[lambda x: 2 * soften(x / 2)])
    assert guard.views == ["median", "soften"]
    assert guard.check(mixed[40:]).flagged.mean() > 0.8
    scoreguard.deploy.export(guard, tmp_path / "guard.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "guard.onnx")
    np.testing.assert_allclose(
        session.run(["score"], {"images": mixed})[0], guard.check(mixed).score, atol=0.01
    )


@pytest.mark.parametrize(
    ("views", "cause"),
    [
        ([], "never stored"),
        ([lambda x: soften(soften(x))], "none of the given"),
        ([soften, torch.sqrt], "not fitted with the view 'sqrt'"),
    ],
)
def test_another_function_or_none_is_refused(folder, views, cause):
    with pytest.raises(InputError, match=cause):
        scoreguard.load(folder / "detector.safetensors", material.network(), views=views)


@pytest.mark.parametrize(
    ("view", "cause"),
    [
        (lambda x: x + torch.rand_like(x) / 9, "random"),
        (lambda x: x[..., 1:], "same shape"),
        (lambda x: 255 * x, "same shape, in"),
        (lambda x: x.filter(), "fails on a tensor"),
    ],
)
def test_a_bad_view_is_refused_before_any_attack(view, cause):
    def attack(*_):
        pytest.fail("the attack ran")

    with pytest.raises(InputError, match=cause):
        scoreguard.fit(material.network(), IMAGES[:60], views=[view], attacks=attack)


def test_a_numpy_view_can_be_audited():
    def median(images):
        return ndimage.median_filter(images.numpy(), (1, 1, 3, 3))

    guard = scoreguard.fit(material.network(), IMAGES[:100], views=median, **QUICK)
    result = scoreguard.audit(guard, IMAGES[100:120], epsilons=[0.4], limit=10)
    assert result["budgets"][0]["evasion_rate"] > 0.7


def test_the_command_line_takes_files(cli, files, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import foolbox\n"
        "def shade(images):\n    return images**2\n"
        "pgd = foolbox.attacks.LinfPGD(steps=5, rel_stepsize=0.4)\n"
    )
    model, views = ["--model", files.model], ["--views", f"{tmp_path}/mine.py:shade"]
    fit = ["--data", files.fit, "--limit", 80, "--attacks", f"{tmp_path}/mine.py:pgd:60/255"]
    assert "pgd:60/255" in cli("fit", *model, *views, *fit, "--no-audit", "--out", tmp_path).out
    check = ["check", tmp_path / "detector.safetensors", files.new, *model]
    assert "--views file.py:function" in cli(*check).err
    assert "0 could not be judged" in cli(*check, *views).err
