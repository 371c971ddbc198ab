"""One-logit models whose positives are rare: what the report says, and what fresh images show."""

import argparse

import numpy as np
import torch
from material import SHARED, module, record
from sklearn.linear_model import LogisticRegression

import scoreguard
from scoreguard.images.decode import Frame
from scoreguard.images.sources import open_images, open_training_images

MODELS = {"resnet20": 9, "resnet56": 3, "resnet18": 2}
"""The CIFAR-10 class that each network tells from the rest: truck, cat and bird."""


def read(images, rows):
    batch = images.read(rows, Frame(3, 32, 32))
    return torch.from_numpy(batch.pixels), np.array(batch.labels)


def one_logit(name, positive):
    """A logistic head on the network's features, from 2,000 of its training images."""
    body = module(name)
    setattr(body[1], "fc" if name == "resnet18" else "linear", torch.nn.Identity())
    images, labels = read(open_training_images(SHARED / "data/cifar10"), range(2000))
    features = torch.cat([body(part) for part in images.split(100)])
    rule = LogisticRegression(alpha=10, max_iter=2000).fit(features, labels == positive)
    head = torch.nn.Linear(features.shape[1], 1)
    head.load_state_dict(
        {"weight": torch.tensor(rule.coef_), "bias": torch.tensor(rule.intercept_)}
    )
    return torch.nn.Sequential(body, head).eval()


def drawn(is_positive, rows, count, share):
    positives = round(count * share)
    return np.sort(
        np.r_[rows[is_positive[rows]][:positives], rows[~is_positive[rows]][: count - positives]]
    )


def measure(name, positive, share, fitting, fresh):
    images, labels = read(open_images(SHARED / "data/cifar10"), range(10_000))
    model, is_positive = scoreguard.Classifier(one_logit(name, positive)), labels == positive
    rows = drawn(is_positive, fitting, 2000, share)
    guard = scoreguard.fit(model, images[rows], is_positive[rows].astype(int), progress=False)
    own = guard.metrics["methods"]["views"]
    rare = fresh[is_positive[fresh]]
    attacked = scoreguard.attacks.FGSM(epsilon=8 / 255)(
        model, images[rare], np.ones(len(rare), int), progress=False
    )
    caught = guard.check(attacked.images[attacked.success]).flagged
    alarms = guard.check(images[drawn(is_positive, fresh, 1000, share)]).flagged
    reported = own["sides"]["rare"]["attacks"]["fgsm-strong"]
    result = {
        "fresh": (caught.mean(), len(caught)),
        "reported": (reported["rate"], reported["count"]),
        "headline": (own["detection_rate"]["rate"], own["detection_rate"]["count"]),
        "false alarms": (alarms.mean(), len(alarms)),
        "false alarms, rare": (guard.check(images[rare]).flagged.mean(), len(rare)),
    }
    cells = "; ".join(f"{key} {rate:.1%} of {count}" for key, (rate, count) in result.items())
    print(f"{name}, class {positive}, {share:.0%} positives: {cells}", flush=True)
    return result


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    fitting, fresh = np.arange(2500), np.arange(2500, 6900)
    results = {
        f"{name} {share}": measure(name, MODELS[name], share, fitting, fresh)
        for name in parser.parse_args().models
        for share in (0.1, 0.02)
    }
    record("rare-classes", results)
