"""The figures that the paper prints, to set beside measured ones. Rates are in percent."""

from collections.abc import Sequence

from scoreguard.errors import InputError

NETWORKS = {"vgg19_bn": "VGG19", "googlenet": "GoogLeNet", "resnet18": "ResNet18"}
ATTACKS = ("FGSM", "BIM", "Boundary", "CW")
PAIRS = ("CW+BIM", "CW+FGSM", "Boundary+BIM", "Boundary+FGSM")

CLEAN_ACCURACY = {"vgg19_bn": 93.95, "googlenet": 92.85, "resnet18": 93.07}

ATTACK_RESULTS = {
    ("vgg19_bn", "FGSM"): (39.97, 17.6232),
    ("googlenet", "FGSM"): (39.85, 0.2575),
    ("resnet18", "FGSM"): (40.18, 2.7183),
    ("vgg19_bn", "BIM"): (5.17, 8.9903),
    ("googlenet", "BIM"): (4.29, 0.0484),
    ("resnet18", "BIM"): (4.49, 0.2303),
    ("vgg19_bn", "Boundary"): (8.99, 0.0515),
    ("googlenet", "Boundary"): (25.75, 0.0209),
    ("resnet18", "Boundary"): (1.39, 0.0849),
    ("vgg19_bn", "CW"): (4.75, 0.2461),
    ("googlenet", "CW"): (0.55, 0.0140),
    ("resnet18", "CW"): (0.30, 0.0559),
}
"""Table 1: the classifier's accuracy under the attack, and the mean L2 norm."""

DETECTION = {
    ("vgg19_bn", "FGSM"): (71.60, 82.08, 68.43, 82.05),
    ("vgg19_bn", "BIM"): (85.20, 98.70, 84.47, 98.69),
    ("vgg19_bn", "Boundary"): (97.53, 96.30, 97.44, 96.25),
    ("vgg19_bn", "CW"): (89.90, 90.05, 89.99, 90.16),
    ("googlenet", "FGSM"): (72.60, 76.05, 73.69, 74.48),
    ("googlenet", "BIM"): (81.50, 83.60, 77.88, 82.38),
    ("googlenet", "Boundary"): (96.50, 95.50, 96.35, 95.45),
    ("googlenet", "CW"): (93.65, 93.80, 93.58, 93.76),
    ("resnet18", "FGSM"): (70.40, 72.58, 69.23, 71.37),
    ("resnet18", "BIM"): (85.48, 89.48, 83.68, 88.96),
    ("resnet18", "Boundary"): (97.20, 96.28, 97.10, 96.19),
    ("resnet18", "CW"): (93.53, 93.58, 93.63, 93.65),
    ("vgg19_bn", "CW+BIM"): (67.38, 89.90, 54.80, 90.08),
    ("vgg19_bn", "CW+FGSM"): (80.75, 83.65, 79.90, 83.14),
    ("vgg19_bn", "Boundary+BIM"): (73.45, 95.88, 63.73, 95.85),
    ("vgg19_bn", "Boundary+FGSM"): (82.45, 85.80, 81.92, 84.85),
    ("googlenet", "CW+BIM"): (70.93, 84.08, 59.66, 83.92),
    ("googlenet", "CW+FGSM"): (79.68, 82.35, 79.28, 81.37),
    ("googlenet", "Boundary+BIM"): (73.60, 84.93, 63.89, 84.57),
    ("googlenet", "Boundary+FGSM"): (78.93, 80.93, 78.53, 79.58),
    ("resnet18", "CW+BIM"): (70.45, 88.30, 60.49, 88.40),
    ("resnet18", "CW+FGSM"): (78.68, 79.33, 79.03, 79.52),
    ("resnet18", "Boundary+BIM"): (72.73, 90.05, 62.16, 89.61),
    ("resnet18", "Boundary+FGSM"): (77.93, 78.85, 78.31, 77.76),
}
"""Tables 2 and 3: the accuracy of the margin and of the SVM, then their F1."""


def networks(names: Sequence[str]) -> list[str]:
    """`names`, checked, in the paper's order."""
    if not names:
        raise InputError(f"name at least one of {', '.join(NETWORKS)}")
    for name in names:
        if name not in NETWORKS:
            raise InputError(f"unknown network {name!r}; choose from {', '.join(NETWORKS)}")
    return [name for name in NETWORKS if name in names]
