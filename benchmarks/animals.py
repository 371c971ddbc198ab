"""Two-class models at 224 pixels: whether a photograph shows an animal."""

from dataclasses import replace

import torch

from scoreguard import Classifier

ANIMALS = 398
"""ImageNet's index lists its animals first."""


class AnimalOrNot(torch.nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, images):
        logits = self.network(images)
        sides = logits[:, ANIMALS:], logits[:, :ANIMALS]
        return torch.stack([side.logsumexp(dim=1) for side in sides], dim=1)


def _two_classes(name):
    model = Classifier(f"timm:{name}")
    model.network = AnimalOrNot(model.network)
    model.inputs = replace(model.inputs, class_names=("other", "animal"))
    return model


def mobilenet():
    return _two_classes("mobilenetv3_small_100.lamb_in1k")


def resnet18():
    return _two_classes("resnet18.a1_in1k")
