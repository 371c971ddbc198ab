"""What reaches the network equals what the library's, or the user's, own function gives it."""

import json

import material
import numpy as np
import onnxruntime
import pytest
import timm
import torch
import transformers
from PIL import Image
from sklearn.datasets import load_sample_image
from torch import nn
from torchvision import transforms

import scoreguard
from scoreguard import Classifier
from scoreguard.errors import InputError, ModelError, UnreadableImageError, WrongModelError
from scoreguard.images.decode import decode, to_pillow
from scoreguard.images.readings import readings
from scoreguard.models import hubs

PHOTOGRAPH = Image.fromarray(load_sample_image("china.jpg")).resize((331, 250))
IMAGES, LABELS = (part[1:101] for part in material.digits())
QUICK = {"attacks": "fgsm", "views": "median", "audit": False}


def network_input(loaded, picture):
    """Our pixels, through our normalisation; and the size of one level there."""
    classifier = Classifier(nn.Identity())
    _, inputs = loaded
    classifier.inputs = inputs
    pixels = decode(picture, classifier.frame_for((3, picture.height, picture.width)))
    mean, std = (np.reshape(v, (-1, 1, 1)) for v in (inputs.mean or 0, inputs.std or 1))
    return (pixels[list(inputs.order or range(3))] - mean) / std, 1 / 255 / std.max()


def test_every_timm_configuration_gives_the_pixels_of_its_transform():
    from timm.models import get_pretrained_cfg, list_pretrained

    keys = ("input_size", "crop_pct", "crop_mode", "interpolation", "mean", "std")
    configs = [get_pretrained_cfg(name).to_dict() for name in list_pretrained()]
    distinct = {repr([config[key] for key in keys]): config for config in configs}
    assert len(distinct) > 100
    for config in distinct.values():
        network = nn.Module()
        network.pretrained_cfg, network.num_classes = config, 3
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
        found, level = network_input(hubs.describe_timm(network), PHOTOGRAPH)
        assert np.abs(found - transform(PHOTOGRAPH).numpy()).max() < 0.01 * level, config


def described(processor, monkeypatch, network=None):
    network = network or nn.Module()
    network.name_or_path, network.config = (
        "folder",
        getattr(network, "config", transformers.ViTConfig()),
    )
    monkeypatch.setattr(
        transformers.AutoImageProcessor, "from_pretrained", lambda *_, **__: processor
    )
    return hubs.describe_hugging_face(network)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *(
            (name, {})
            for name in ["MobileViT", "EfficientNet", "DeiT", "Levit", "PoolFormer", "Perceiver"]
        ),
        *(
            (name, {})
            for name in ["ViT", "ConvNext", "Beit", "Bit", "CLIP", "Siglip", "MobileNetV2"]
        ),
        ("EfficientNet", {"rescale_offset": True, "rescale_factor": 2 / 255, "include_top": False}),
        ("Donut", {"size": {"height": 320, "width": 240}}),
        ("TimmWrapper", {"pretrained_cfg": {"crop_mode": "border", "crop_pct": 1.15}}),
    ],
)
def test_a_processor_gives_its_own_pixels(family, settings, monkeypatch):
    processor = getattr(transformers, f"{family}ImageProcessor")(**settings)
    loaded = described(processor, monkeypatch)
    for picture in (PHOTOGRAPH, PHOTOGRAPH.rotate(90, expand=True), PHOTOGRAPH.resize((90, 70))):
        found, level = network_input(loaded, picture)
        expected = processor(picture, return_tensors="pt")["pixel_values"][0].numpy()
        assert np.abs(found - expected).max() < 0.03 * level


def test_siglip2_gets_its_patches_and_another_grid_is_never_clean(monkeypatch):
    small = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    config = transformers.Siglip2Config(vision_config=small, text_config=small, num_labels=5)
    network = transformers.Siglip2ForImageClassification(config).eval()
    processor = transformers.Siglip2ImageProcessor()
    described(processor, monkeypatch, network)
    expected = network(**processor(PHOTOGRAPH, return_tensors="pt")).logits.detach()
    found = Classifier(network)([PHOTOGRAPH, PHOTOGRAPH, PHOTOGRAPH.resize((100, 400))])
    np.testing.assert_allclose(found[:1], expected, atol=1e-4)
    assert np.isnan(found[2]).all()


def test_a_hub_model_reads_its_own_size_both_ways_and_refuses_a_sliver():
    network = timm.create_model("test_resnet").eval()
    transform = timm.data.create_transform(
        **timm.data.resolve_model_data_config(network), normalize=False
    )
    frame = Classifier(network).frame_for((3, 250, 331))
    picture = PHOTOGRAPH.resize(frame.size)
    as_it_is, cropped = (255 * reading.pixels for reading in readings(picture, frame))
    np.testing.assert_allclose(as_it_is, np.asarray(picture).transpose(2, 0, 1), atol=1e-3)
    np.testing.assert_allclose(cropped, transform(picture), atol=1e-3)
    assert len(list(readings(PHOTOGRAPH, frame))) == 1
    with pytest.raises(UnreadableImageError, match="too thin"):
        decode(Image.new("RGB", (60_000, 1)), frame)


def test_a_grey_timm_model_works_on_one_image():
    network = timm.create_model("test_resnet", in_chans=1).eval()
    config = timm.data.resolve_model_data_config(network) | {"mean": (0.5,), "std": (0.5,)}
    inputs = timm.data.create_transform(**config)(PHOTOGRAPH.convert("L"))[None]
    np.testing.assert_allclose(
        Classifier(network)(PHOTOGRAPH), material.logits_of(network, inputs), atol=1e-4
    )


def test_an_export_of_a_hub_model_stands_in_only_with_the_same_resizing(tmp_path):
    photographs = [PHOTOGRAPH.rotate(9 * turn) for turn in range(40)]
    for mode in ("center", "border"):
        torch.manual_seed(0)
        network = timm.create_model(
            "test_resnet", pretrained_cfg_overlay={"crop_mode": mode}
        ).eval()
        with torch.no_grad():  # An untrained network needs help to tell any two images apart.
            network.train()(torch.rand(8, 3, 64, 64))
            network.eval().fc.weight[2:] = 0
            network.fc.bias[2:] = -9
            network.fc.bias[:2] -= network(torch.rand(4, 3, 160, 160))[:, :2].mean(dim=0)
        guard = scoreguard.fit(
            network, photographs, attacks="ddn:steps=10", views=0, texture=False, audit=False
        )
        guard.save(tmp_path / mode)
        bare = nn.Sequential(network)
        if mode == "border":
            with pytest.raises(WrongModelError, match="preprocessed in another way"):
                scoreguard.load(tmp_path / mode, bare)
        else:
            found = scoreguard.load(tmp_path / mode, bare).check(PHOTOGRAPH).logits
            np.testing.assert_allclose(found, guard.check(PHOTOGRAPH).logits, atol=1e-3)


def opencv_style(picture):
    small = picture.resize((20, 24), Image.Resampling.NEAREST)
    return np.asarray(small)[..., ::-1] - np.array([104, 117, 123], dtype=np.float32)


FUNCTIONS = {
    "BGR and 0-255": opencv_style,
    "torchvision": transforms.Compose(
        [
            transforms.Resize(30),
            transforms.CenterCrop((24, 20)),
            transforms.ToTensor(),
            transforms.Normalize(0.4, 0.2),
        ]
    ),
    "a tensor": lambda x: 255 * nn.functional.interpolate(x, (24, 20), mode="bilinear").flip(1),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_model_gets_what_the_users_function_returns(name):
    torch.manual_seed(0)
    linear = nn.Linear(3 * 24 * 20, 4).requires_grad_(False)
    given = transforms.ToTensor()(PHOTOGRAPH)[None] if name == "a tensor" else PHOTOGRAPH
    inputs = torch.as_tensor(FUNCTIONS[name](given)).squeeze()[None]

    def model(batch):
        assert batch.shape[1:] == inputs.shape[1:]
        return linear(batch.flatten(1))

    found = Classifier(model, preprocess=FUNCTIONS[name])(PHOTOGRAPH)
    np.testing.assert_allclose(found, model(inputs), atol=2e-2)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: (x - x.mean()) / x.std(), "move that step into the model"),
        (lambda x: x**2.2, "move that step into the model"),
        (transforms.RandomCrop(100), "is random"),
        (lambda x: x.nothing(), "fails on a PIL image"),
    ],
)
def test_a_function_that_cannot_be_followed_is_refused(function, cause):
    with pytest.raises(ModelError, match=cause):
        Classifier(nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten()), preprocess=function)(
            PHOTOGRAPH
        )


SERVICE = """
import material, numpy, torch
class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.network = material.network()
    def forward(self, levels):
        return self.network(levels / 255)
def prepare(picture):
    return numpy.asarray(picture.convert("L").resize((16, 16), 0), "float32")[None]
def smooth(picture):
    return numpy.asarray(picture.convert("L").resize((16, 16), 3), "float32")[None]
def unscaled(picture):
    return prepare(picture) / 255
"""


def test_a_service_with_its_own_preprocessing_from_fit_to_export(cli, tmp_path):
    (service := tmp_path / "service.py").write_text(SERVICE)
    for row, (image, label) in enumerate(zip(IMAGES, LABELS, strict=True)):
        (tmp_path / f"data/{label}").mkdir(parents=True, exist_ok=True)
        to_pillow(image).resize((48, 48), 0).save(tmp_path / f"data/{label}/{row}.png")
    model, own = ["--model", f"{service}:Model"], ["--preprocess", f"{service}:prepare"]
    fit = [
        "fit",
        *model,
        "--data",
        tmp_path / "data",
        "--attacks",
        "fgsm",
        "--views",
        1,
        "--no-audit",
    ]
    assert "--preprocess" in cli(*fit, "--size", 16, "--out", tmp_path / "blind").err
    assert cli(*fit, *own, "--out", tmp_path).status == 0
    check = [
        "check",
        tmp_path / "detector.safetensors",
        tmp_path / f"data/{LABELS[0]}/0.png",
        *model,
    ]
    assert json.loads(cli(*check, *own, "--format", "json").out)["label"] == LABELS[0]
    assert "fitted with the preprocessing 'prepare'" in cli(*check).err
    for other in ("smooth", "unscaled"):
        assert "another way" in cli(*check, "--preprocess", f"{service}:{other}").err
    assert cli("export", check[1], *model, *own, "--out", tmp_path / "guard.onnx").status == 0
    (logits,) = onnxruntime.InferenceSession(tmp_path / "guard.onnx").run(
        ["logits"], {"images": IMAGES}
    )
    np.testing.assert_allclose(logits, material.logits_of(material.network(), IMAGES), atol=1e-3)


def test_a_function_that_only_scales_leaves_resizing_to_the_readings():
    network = material.network()
    model = Classifier(lambda x: network(x / 255), preprocess=lambda x: x * 255)
    guard = scoreguard.fit(model, IMAGES, LABELS, **QUICK)
    large = to_pillow(IMAGES[0]).resize((50, 50))
    assert guard.check(large).label == LABELS[0]
    assert len(list(readings(large, guard.runner.frame))) == 4


def test_a_name_without_a_file_is_refused():
    with pytest.raises(InputError, match=r"file\.py:function"):
        Classifier(material.network(), preprocess="prepare")
