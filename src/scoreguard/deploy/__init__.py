"""Putting a detector into service: as a PyTorch module, as one ONNX file, or over HTTP."""

from scoreguard.deploy.modules import REASONS, DetectorModule, GuardModule
from scoreguard.deploy.onnx_export import export
from scoreguard.deploy.serving import serve

__all__ = ["REASONS", "DetectorModule", "GuardModule", "export", "serve"]
