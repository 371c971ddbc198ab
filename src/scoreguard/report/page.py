"""report.html and audit.html."""

from collections.abc import Sequence
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from scoreguard.data.harmless import DESCRIPTIONS
from scoreguard.report import charts, wording
from scoreguard.report.gallery import Example


def render(metrics: dict[str, Any], examples: Sequence[Example] = ()) -> str:
    own = metrics["methods"][metrics["method"]]
    measured = {
        name: a["detection_rate"]
        for name, a in own["attacks"].items()
        if a["detection_rate"]["count"]
    }
    return _render(
        "report.html",
        metrics=metrics,
        own=own,
        model=metrics.get("model"),
        audit=metrics.get("audit"),
        hardest=min(measured, key=lambda name: measured[name]["rate"], default=None),
        worst_classes=sorted(own["false_alarms_by_class"], key=lambda row: -row["low"])[:10],
        examples=examples,
        harmless=DESCRIPTIONS,
    )


def render_audit(audit: dict[str, Any]) -> str:
    return _render("audit.html", audit=audit)


def _render(template: str, **values: Any) -> str:
    environment = Environment(
        loader=PackageLoader("scoreguard.report"), autoescape=True, undefined=StrictUndefined
    )
    environment.filters.update(
        percent=wording.percent,
        counted=wording.counted,
        rare_names=wording.rare_names,
        interval=wording.interval,
        levels=wording.levels,
        settings=wording.settings,
    )
    environment.globals["charts"] = charts
    return environment.get_template(template).render(values)
