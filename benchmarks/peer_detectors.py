"""The peers' detectors. Each is tuned on the fitting images, and returns a function that scores."""

import copy

import numpy as np
import torch
from art.defences.detector.evasion import BinaryInputDetector
from art.estimators.classification import PyTorchClassifier
from sklearn.covariance import LedoitWolf
from sklearn.linear_model import LogisticRegressionCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import nn

from scoreguard.views.library import blur


def in_batches(function, images):
    return torch.cat([function(part).cpu() for part in images.split(64)]).numpy()


def recall(scores, attacks):
    """The mean over attacks of the share caught at 5% false alarms."""
    threshold = np.quantile(scores[attacks == "clean"], 0.95)
    names = set(attacks) - {"clean"}
    return np.mean([(scores[attacks == name] > threshold).mean() for name in names])


def _sample(attacks):
    """Rows to tune on: 400 clean ones, and up to 80 of each attack."""
    return np.concatenate(
        [np.flatnonzero(attacks == name)[: 400 if name == "clean" else 80] for name in set(attacks)]
    )


def mahalanobis(model, images, attacks, training_images, training_labels):
    """Lee et al. (2018): distances in five hidden layers, joined by logistic regression."""
    network, device = model[1], next(model.parameters()).device
    stages = ("bn1", "layer1", "layer2", "layer3", "layer4")
    layers = [getattr(network, name) for name in stages if hasattr(network, name)]

    def hidden(x):
        found = []
        hooks = [
            layer.register_forward_hook(
                lambda _, __, out: found.append(out.relu().mean((2, 3)).cpu())
            )
            for layer in layers
        ]
        model(x.to(device))
        for hook in hooks:
            hook.remove()
        return found

    gaussians = []
    for parts in zip(*map(hidden, training_images.split(64)), strict=True):
        values = torch.cat(parts)
        means = torch.stack([values[training_labels == c].mean(dim=0) for c in range(10)])
        precision = LedoitWolf().fit(values - means[training_labels]).precision_
        gaussians.append((means, torch.tensor(precision).float()))

    def distance(values, layer):
        gaps = values[:, None] - gaussians[layer][0]
        return (gaps @ gaussians[layer][1] * gaps).sum(dim=2).amin(dim=1)

    def features(x, nudge):
        if not nudge:
            return torch.stack([distance(v, i) for i, v in enumerate(hidden(x))], dim=1)
        x, columns = x.clone().requires_grad_(), []
        for i, values in enumerate(hidden(x)):
            (slope,) = torch.autograd.grad(distance(values, i).sum(), x, retain_graph=True)
            columns.append(distance(hidden(x.detach() - nudge * slope.sign())[i], i))
        return torch.stack(columns, dim=1)

    def fitted(rows, nudge):
        table = in_batches(lambda x: features(x, nudge), images[rows])
        regression = LogisticRegressionCV(class_weight="balanced", scoring="roc_auc")
        pipeline = make_pipeline(StandardScaler(), regression).fit(table, attacks[rows] != "clean")
        return recall(pipeline.decision_function(table), attacks[rows]), nudge, pipeline

    _, nudge, pipeline = max(fitted(_sample(attacks), nudge) for nudge in (0, 0.002))
    print(f"  Mahalanobis chose an input perturbation of {nudge}")
    return lambda x: pipeline.decision_function(in_batches(lambda p: features(p, nudge), x))


class _Residual(nn.Module):
    """Gives the detector the fine detail too; on raw pixels alone it learns far less."""

    def forward(self, images):
        return torch.cat([images - 0.5, 20 * (images - blur(images))], dim=1)


def binary_input_detector(images, attacks, sources):
    """ART's detector around a small network, with its rate and epochs chosen on held-out images."""
    held = sources % 5 == 0
    # Clean images are repeated until they are as many as the attacked ones.
    is_clean = attacks == "clean"
    rows = np.flatnonzero(~held & ~is_clean)
    rows = np.concatenate([rows, np.resize(np.flatnonzero(~held & is_clean), len(rows))])
    targets = np.eye(2, dtype=np.float32)[(~is_clean[rows]).astype(int)]
    best = (-1, None)
    for rate in (1e-3, 5e-3):
        torch.manual_seed(0)
        layers = [_Residual()]
        for width_in, width, stride in ((6, 16, 1), (16, 32, 2), (32, 32, 2)):
            layers += [nn.Conv2d(width_in, width, 3, stride, 1), nn.BatchNorm2d(width), nn.ReLU()]
        network = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 2))
        optimiser = torch.optim.Adam(network.parameters(), rate)
        wrapped = PyTorchClassifier(network, nn.CrossEntropyLoss(), (3, 32, 32), 2, optimiser)
        detector = BinaryInputDetector(wrapped)
        for _ in range(6):
            detector.fit(images[rows].numpy(), targets, batch_size=64, nb_epochs=2)
            quality = recall(_suspicion(detector, images[held]), attacks[held])
            if quality > best[0]:
                best = (quality, copy.deepcopy(detector))
    return lambda x: _suspicion(best[1], x)


def _suspicion(detector, images):
    logits = detector.detect(images.numpy())[0]["predictions"]
    return logits[:, 1] - logits[:, 0]
