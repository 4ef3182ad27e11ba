"""Export of trained networks to ONNX and to bioimage.io packages."""

from ._export import export_model
from ._models import ExportError

__all__ = ["ExportError", "export_model"]
