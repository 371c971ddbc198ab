"""The paper's CIFAR-10 networks, laid out as the checkpoints of huyvnphan/PyTorch_CIFAR10 are."""

from torch import nn
from torchvision import models
from torchvision.models.googlenet import BasicConv2d

from scoreguard.paper.published import networks

MEAN, STD = (0.4914, 0.4822, 0.4465), (0.2471, 0.2435, 0.2616)
CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")


def network(name: str) -> nn.Module:
    """The untrained "vgg19_bn", "googlenet" or "resnet18". It takes images normalised with
    `MEAN` and `STD`, shaped (N, 3, 32, 32).

    >>> paper.network("resnet18").fc.out_features
    10
    """
    (name,) = networks([name])
    return {"vgg19_bn": _vgg19, "googlenet": _googlenet, "resnet18": _resnet18}[name]()


def _vgg19() -> nn.Module:
    built = models.vgg19_bn(num_classes=10, init_weights=False)
    built.avgpool = nn.AdaptiveAvgPool2d(1)
    built.classifier[0] = nn.Linear(512, 4096)
    return built


def _googlenet() -> nn.Module:
    built = models.GoogLeNet(num_classes=10, aux_logits=False, init_weights=False)
    built.conv1 = BasicConv2d(3, 192, kernel_size=3, padding=1)
    built.maxpool1 = built.conv2 = built.conv3 = built.maxpool2 = nn.Identity()
    built.maxpool3 = built.maxpool4 = nn.MaxPool2d(3, stride=2, padding=1)
    return built


def _resnet18() -> nn.Module:
    built = models.resnet18(num_classes=10)
    built.conv1 = nn.Conv2d(3, 64, 3, padding=1, bias=False)
    return built
