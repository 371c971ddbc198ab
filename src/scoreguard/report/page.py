"""The HTML pages: report, audit and review."""

import base64
import hashlib
import inspect
from importlib.resources import files

from jinja2 import Environment, PackageLoader, StrictUndefined

from scoreguard.images.harmless import DESCRIPTIONS
from scoreguard.report import charts, gallery, wording
from scoreguard.terminal import printable


def render(template: str, **values: object) -> str:
    loader = PackageLoader("scoreguard.report")
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
    environment.filters |= dict(inspect.getmembers(wording, inspect.isfunction))
    environment.filters["printable"] = printable
    environment.globals.update(charts=charts, pictures=gallery.pictures, harmless=DESCRIPTIONS)
    # A page's policy lets this one script run, by its hash.
    script = files("scoreguard.report").joinpath("templates/volume.js").read_text("utf-8")
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return environment.get_template(template).render(values, script=script, script_hash=digest)
