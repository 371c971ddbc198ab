"""Views: transforms that should not change an image's label, and a model's logits under them."""

from scoreguard.views.library import LIBRARY
from scoreguard.views.view import View, logits_under, view_logits

__all__ = ["LIBRARY", "View", "logits_under", "view_logits"]
