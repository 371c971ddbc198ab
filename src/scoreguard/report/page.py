"""report.html and audit.html."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from scoreguard.images.harmless import DESCRIPTIONS
from scoreguard.report import charts, gallery, wording


def render(template: str, **values: object) -> str:
    loader = PackageLoader("scoreguard.report")
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
    figures = "percent", "counted", "interval", "levels", "settings"
    sentences = "transfer_caveat", "hardening_advice", "gate_meanings"
    for name in (*figures, *sentences, "rare_names", "hardest", "gates_alone"):
        environment.filters[name] = getattr(wording, name)
    environment.globals.update(charts=charts, pictures=gallery.pictures, harmless=DESCRIPTIONS)
    return environment.get_template(template).render(values)
