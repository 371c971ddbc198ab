"""Models by name or file."""

import pickle
import sys

import material
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file
from torch.jit._script import script

import scoreguard
from scoreguard import Classifier, attacks
from scoreguard.errors import MissingExtraError, ModelError, OutputError

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
IMAGES = material.digits()[0][:13]
LOGITS = material.logits_of(material.network(), IMAGES)


def stored(kind, folder):
    model, example = material.network(), (torch.tensor(IMAGES[:4]),)
    path = folder / f"model.{kind.split()[-1]}"
    free = None if "fixed" in kind else [{0: torch.export.Dim.DYNAMIC}]
    if path.suffix == ".pt":
        script(model).save(path)
    elif path.suffix == ".pt2":
        torch.export.save(torch.export.export(model, example, dynamic_shapes=free), path)
    else:
        torch.onnx.export(model, example, path, dynamic_shapes=free, verbose=False)
    return path


@pytest.mark.parametrize("kind", ["pt", "pt2", "fixed pt2", "onnx", "fixed onnx"])
def test_a_stored_model_scores_gives_gradients_and_stands_in(kind, tmp_path, run, guard):
    model = Classifier(stored(kind, tmp_path))
    np.testing.assert_allclose(model(IMAGES), LOGITS, atol=1e-4)
    assert attacks.DDN(steps=12)(model, IMAGES).success.all()
    other = scoreguard.load(run / "detector.safetensors", model)
    np.testing.assert_allclose(other.check(IMAGES).score, guard.check(IMAGES).score, atol=1e-2)


def test_a_conversion_with_wrong_gradients_is_not_used(tmp_path, monkeypatch):
    model = material.network()
    model.register_forward_pre_hook(lambda _, x: 2 * x[0].detach() - x[0])
    monkeypatch.setattr("onnx2pytorch.ConvertModel", lambda *_, **__: model)
    with pytest.raises(ModelError, match="needs gradients"):
        attacks.FGSM()(stored("onnx", tmp_path), IMAGES)


def test_a_numpy_function_with_channels_last_is_fitted_without_gradients(tmp_path):
    network = material.network()

    def predict(batch):
        return material.logits_of(network, np.transpose(batch.astype("float32"), (0, 3, 1, 2)))

    np.testing.assert_allclose(Classifier(predict)(IMAGES), LOGITS, atol=1e-4)
    guard = scoreguard.fit(predict, material.digits()[0][:50], views=0, out=tmp_path)
    assert list(guard.metrics["attacks"]) == ["hsj", "boundary", "square"]
    assert "The model gave no gradients" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("layout", ["plain", "parallel", "nested", "safetensors"])
def test_weights_load_into_a_named_architecture(tmp_path, layout):
    state, path = material.network().state_dict(), tmp_path / "weights.pt"
    parallel = {f"module.{key}": value for key, value in state.items()}
    if layout == "safetensors":
        save_file(state, path := path.with_suffix(".safetensors"))
    else:
        torch.save(
            {"plain": state, "parallel": parallel, "nested": {"epoch": 3, "state_dict": parallel}}[
                layout
            ],
            path,
        )
    with pytest.raises(ModelError, match=r"--model file\.py:function --weights"):
        Classifier(path)
    np.testing.assert_allclose(
        Classifier(material.network(seed=1), weights=path)(IMAGES), LOGITS, atol=1e-4
    )


def test_weights_cannot_run_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    torch.save({"state_dict": Trap()}, tmp_path / "weights.pt")
    with pytest.raises(ModelError, match="cannot load"):
        Classifier(material.network(), weights=tmp_path / "weights.pt")
    assert not (tmp_path / "ran").exists()


def test_a_module_path_names_a_model():
    np.testing.assert_allclose(Classifier("material:network")(IMAGES), LOGITS, atol=1e-4)
    with pytest.raises(ModelError, match="defines no 'nothing'"):
        Classifier("material:nothing")


def test_a_missing_extra_is_named_with_its_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(MissingExtraError, match=r'pip install "\.\[timm\]"'):
        Classifier("timm:resnet18")


def photograph():
    from sklearn.datasets import load_sample_image

    return Image.fromarray(load_sample_image("flower.jpg"))


@pytest.mark.hub
def test_a_timm_model_brings_its_preprocessing():
    import timm

    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    expected = material.logits_of(model, transform(photograph())[None])
    np.testing.assert_allclose(
        Classifier("timm:resnet18.a1_in1k")(photograph()), expected, atol=0.05
    )


@pytest.mark.hub
@pytest.mark.parametrize("name", ["microsoft/resnet-50", "google/vit-base-patch16-224"])
def test_a_hugging_face_model_brings_its_preprocessing(name):
    from transformers import AutoImageProcessor, AutoModelForImageClassification

    inputs = AutoImageProcessor.from_pretrained(name)(photograph(), return_tensors="pt")
    expected = AutoModelForImageClassification.from_pretrained(name)(**inputs).logits.detach()
    np.testing.assert_allclose(Classifier(f"hf:{name}")(photograph()), expected, atol=0.1)


class Typed(torch.nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.dtype, self.network = dtype, material.network()
        if dtype == torch.float16:
            self.network.half()

    def forward(self, images):
        return self.network(images.float() / 255 if self.dtype == torch.uint8 else images)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float16])
def test_onnx_with_a_coarse_input_scores_is_attacked_and_exports(dtype, tmp_path):
    example, path = (torch.tensor(IMAGES[:4]).to(dtype),), tmp_path / "model.onnx"
    torch.onnx.export(Typed(dtype).eval(), example, path, dynamic_shapes=[{0: "N"}], verbose=False)
    model = Classifier(path)
    np.testing.assert_allclose(model(IMAGES[:1]), LOGITS[:1], atol=0.03)
    assert attacks.DDN(steps=12)(model, IMAGES).success.all()
    guard = scoreguard.fit(
        model, material.digits()[0][:80], attacks="fgsm", views="median", audit=False
    )
    scoreguard.deploy.export(guard, tmp_path / "guard.onnx")
    with pytest.raises(OutputError, match="is an input"):
        scoreguard.deploy.export(guard, path, overwrite=True)


def test_onnx_of_over_two_gigabytes_scores(tmp_path):
    from onnx import TensorProto, helper, numpy_helper, save

    weights = np.random.default_rng(0).normal(size=(256, 10)).astype("float32")
    table = TensorProto(
        name="table", dims=[2**29 + 16], data_type=TensorProto.FLOAT, data_location=1
    )
    table.external_data.add(key="location", value="table.bin")
    with (tmp_path / "table.bin").open("wb") as sparse:
        sparse.truncate(4 * table.dims[0])
    nodes = [
        helper.make_node("Flatten", ["x"], ["flat"]),
        helper.make_node("MatMul", ["flat", "weights"], ["plain"]),
        helper.make_node("ArgMax", ["plain"], ["best"], axis=1),
        helper.make_node("Gather", ["table", "best"], ["zeros"]),
        helper.make_node("Add", ["plain", "zeros"], ["y"]),
    ]
    x, y = (
        helper.make_tensor_value_info(name, 1, shape)
        for name, shape in (("x", ["N", 1, 16, 16]), ("y", ["N", 10]))
    )
    graph = helper.make_graph(
        nodes, "large", [x], [y], [table, numpy_helper.from_array(weights, "weights")]
    )
    save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9),
        tmp_path / "large.onnx",
    )
    found = Classifier(tmp_path / "large.onnx")(IMAGES[:1])
    np.testing.assert_allclose(found, IMAGES[:1].reshape(1, -1) @ weights, atol=1e-4)


def test_onnx_travels_with_its_weights(tmp_path):
    packed = pickle.dumps(Classifier(stored("onnx", tmp_path)))
    for path in tmp_path.iterdir():
        path.unlink()
    np.testing.assert_allclose(pickle.loads(packed)(IMAGES), LOGITS, atol=1e-4)


def test_annotations_may_name_what_only_a_type_checker_imports(tmp_path):
    (tmp_path / "typed.py").write_text(
        "import material, torch\n"
        "class Typed(torch.nn.Sequential):\n"
        "    def forward(self, *, images: Batch) -> Scores:\n"
        "        return super().forward(images)\n"
        "def build() -> Network:\n"
        "    return Typed(material.network())\n"
    )
    model = Classifier(f"{tmp_path}/typed.py:build")
    np.testing.assert_allclose(model(IMAGES), LOGITS, atol=1e-4)
