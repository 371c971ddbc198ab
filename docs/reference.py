"""Writes api.md from the docstrings: python docs/reference.py"""

import inspect
import re
from pathlib import Path

import scoreguard
from scoreguard import attacks, deploy, paper
from scoreguard.pipeline import demo
from scoreguard.plugins import signature_of

MEMBERS = {
    "Guard": ("check", "stream", "calibrate", "save"),
    "Detector": ("fit", "check", "calibrate", "save"),
    "Monitor": ("check", "alarms", "clear", "save"),
    "Verdicts": ("records",),
}
HEAD = """# API reference

Generated from the docstrings by `docs/reference.py`. The tests run every example, with these names:

| Name | Holds |
|---|---|
| `model`, `images` | The demo's network, and digits that it was not trained on |
| `guard` | The guard in the example of `scoreguard.fit` |
| `clean_scores`, `attacked_scores`, `detector` | Arrays shaped (400, 10), and their detector |
| `tiny_cifar`, `paper_run` | A folder of a few labelled images, and one that `reproduce` wrote |
"""


def public():
    """Each public name, and what it stands for."""
    for module in (scoreguard, attacks, deploy, paper, demo):
        for name in module.__all__:
            if callable(thing := getattr(module, name)):
                yield f"{module.__name__}.{name}", thing
                yield from ((f"{name}.{m}", getattr(thing, m)) for m in MEMBERS.get(name, ()))


def section(name, thing):
    prose, _, example = inspect.getdoc(thing).partition(">>> ")
    prose = re.sub(r"(?m)^    (\w[\w, ]*): ", r"- `\1`: ", prose.replace("Args:\n", "")).replace(
        " " * 8, "  "
    )
    return f"## `{name}{arguments(name, thing)}`\n\n{prose}```pycon\n>>> {example}\n```\n"


def arguments(name, thing):
    if name.split(".")[-1] in (
        "Guard",
        "Detector",
        "Verdicts",
        "AttackResult",
        "Method",
        "ScoreguardError",
    ):
        return ""
    signature = signature_of(thing)
    plain = [
        p.replace(annotation=p.empty) for p in signature.parameters.values() if p.name != "self"
    ]
    return re.sub(
        r"\d\.\d{9,}",
        lambda found: f"{255 * float(found[0]):.0f}/255",
        str(inspect.Signature(plain)),
    )


def page():
    return "\n".join([HEAD, *(section(*each) for each in public())])


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(page())
