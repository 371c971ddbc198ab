"""A guard with and without a hardened copy: what it catches, recovers and lets through.

python benchmarks/evasion.py [MODEL ...] [detection] [audit] [apgd]
"""

import sys
import warnings

import attackers
import honest
import material
import numpy as np
import torch
from detection import FEWEST_SUCCESSES
from pyautoattack.autopgd_base import APGDAttack, APGDAttack_targeted

import scoreguard
from scoreguard.attacks.geometry import round_within_box
from scoreguard.deploy import GuardModule
from scoreguard.detection.calibration import p_values
from scoreguard.evaluation.metrics import Audit
from scoreguard.evaluation.rates import mean_rate, rate
from scoreguard.models.context import kept_memory
from scoreguard.models.fast import accelerated
from scoreguard.records import from_json
from scoreguard.report.text import audit_summary
from scoreguard.report.wording import counted, percent

AUDITED = {"resnet20": 200, "resnet18": 70, "animals": 36}
"""The last are too few for the attacker who fits a detector, who is left out there."""
SPLITS = 1000


class Trial:
    def __init__(self, name):
        self.name, self.model = name, scoreguard.Classifier(material.model_name(name))
        self.guards = material.both_guards(material.hardened_fit(name), name)
        self.images, self.labels = material.held_out(name)
        self.victims = material.correct(name, AUDITED[name])

    def verdicts(self, images):
        guard = self.guards["hardened"]
        seen = guard.observer.pixels(guard.runner, images.numpy())
        return {who: each.detector.judge(*seen) for who, each in self.guards.items()}


def successes(name):
    """Each attacker's attacks with enough successes, or else all of theirs as one."""
    made = {}
    for (attacker, _), (levels, sources, _) in attackers.attacked(name).items():
        made.setdefault(attacker, []).append((levels, sources))
    for attacker, parts in made.items():
        enough = [part for part in parts if len(part[0]) >= FEWEST_SUCCESSES]
        yield attacker, enough or [tuple(map(torch.cat, zip(*parts, strict=True)))]


def detection(trial):
    rows, groups = {}, {}
    for attacker, parts in successes(trial.name):
        groups[attacker] = [(trial.verdicts(x / 255), sources.numpy()) for x, sources in parts]
    clean = trial.verdicts(trial.images)
    jpeg = trial.verdicts(honest.saved_as(trial.images[:1000], "JPEG", 50))
    for who, guard in trial.guards.items():
        print(f"\n{trial.name}, {who}: caught at 5% and 1% false alarms; label recovered")
        for attacker, parts in groups.items():
            verdicts, sources = [each[who] for each, _ in parts], [rows for _, rows in parts]
            hits = [[each.p_value <= fpr for each in verdicts] for fpr in (0.05, 0.01)]
            truths = (trial.labels.numpy()[each] for each in sources)
            hits.append([v.recovered_label == y for v, y in zip(verdicts, truths, strict=True)])
            rates = rows[f"{who}: {attacker}"] = [mean_rate(each, sources) for each in hits]
            print(f"  {attacker:34}{counted(rates[0], 1):>16}", *(percent(r, 1) for r in rates[1:]))
        alarms = {
            "clean": rate(clean[who].flagged),
            "JPEG 50": rate(jpeg[who].flagged[jpeg[who].label == trial.labels[:1000].numpy()]),
        }
        mean = over_splits(guard.detector.calibration, clean[who].score)
        print("  False alarms:", *(f"{k} {counted(v, 1)};" for k, v in alarms.items()), end=" ")
        print(f"over {SPLITS} splits {mean:.2%}")
        rows[f"{who}: false alarms"] = alarms | {"over splits": mean}
    return rows


def over_splits(calibration, fresh):
    """The mean false-alarm rate when the calibration images are drawn anew from all clean ones."""
    rng, scores, count = np.random.default_rng(0), np.r_[calibration, fresh], len(calibration)
    orders = (rng.permutation(scores) for _ in range(SPLITS))
    return np.mean([p_values(each[count:], np.sort(each[:count])) <= 0.05 for each in orders])


def attackers_guard(trial):
    """With other images, another seed, and a copy with less training."""
    own = material.WORK / f"attacker-{trial.name}"
    if not (own / "detector.safetensors").exists():
        images, labels = material.tensors(trial.name, range(4000, 4500))
        options = {"views": trial.guards["hardened"].views, "audit": False, "seed": 1}
        options |= {
            "harden": material.training_images(trial.name),
            "harden_steps": max(material.HARDENING_STEPS[trial.name] // 25, 100),
        }
        scoreguard.fit(trial.model, images, labels, out=own, **options)
    return scoreguard.load(own / "detector.safetensors", trial.model)


def audit(trial):
    theirs = None if trial.name == "animals" else attackers_guard(trial)
    surrogate = next(reversed(attackers.surrogates(trial.name).values()))
    options = {"attacker_guard": theirs, "surrogates": surrogate, "limit": 200}
    result = scoreguard.audit(trial.guards["hardened"], *trial.victims, **options)
    print(trial.name, "median L2", result["median_l2"], result["first_evaded_by"])
    print(*audit_summary(from_json(result, Audit)), sep="\n", flush=True)
    return result


def as_one_model(module, guard, label):
    """Logits in which `label` wins wherever the model names it or the guard flags the image."""
    threshold = guard.detector.threshold

    def model(images):
        logits, score, _, _ = module(images)
        own = torch.arange(logits.shape[1], device=logits.device) == label
        rival = logits.masked_fill(own, -torch.inf).amax(dim=1)
        lead = logits[:, label] - rival
        return (rival + lead.where(lead > 0, score - threshold))[:, None].where(own, logits)

    return model


@kept_memory()
def apgd(trial):
    """The AutoAttack package's APGD, untargeted and then aimed at two classes, 100 steps each."""
    guard, (images, labels), rows = trial.guards["hardened"], trial.victims, {}
    won, device = torch.zeros(len(labels), dtype=torch.bool), guard.runner.device
    runners = guard.runner, guard.observer.networks["copy"].model.runner
    module = GuardModule(guard, *(accelerated(r.graph, images[:2].to(device)) for r in runners))
    kinds = [APGDAttack, APGDAttack_targeted] if guard.runner.classes > 3 else [APGDAttack]
    for level in (1, 2, 4) if trial.name == "resnet20" else (2, 4):
        for label, kind in ((label, kind) for label in labels.unique().tolist() for kind in kinds):
            if not len(left := ((labels == label) & ~won).nonzero()[:, 0]):
                continue
            attack = kind(as_one_model(module, guard, label), eps=level / 255, device=device)
            attack.n_target_classes, x = 2, images[left].to(device)
            found = attack.perturb(x, labels[left].to(device)).detach()
            verdicts = guard.check(round_within_box(found, x, level / 255))
            won[left] = torch.from_numpy(~verdicts.flagged & (verdicts.label != label))
        rows[f"{level}/255"] = rate(won.numpy())
        print(trial.name, f"APGD at {level}/255:", counted(rows[f"{level}/255"], 1), flush=True)
    return rows


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    parts = {part.__name__: part for part in (detection, audit, apgd)}
    for name in [word for word in sys.argv[1:] if word not in parts] or material.HARDENING_STEPS:
        trial = Trial(name)
        for title in [word for word in sys.argv[1:] if word in parts] or parts:
            material.record(f"evasion-{title}-{name}", parts[title](trial))
