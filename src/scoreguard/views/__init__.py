"""Views: transforms that should not change an image's label, and a model's logits under them."""

from scoreguard.views.library import LIBRARY
from scoreguard.views.observer import Observed, Observer
from scoreguard.views.view import View

__all__ = ["LIBRARY", "Observed", "Observer", "View"]
