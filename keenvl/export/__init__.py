"""Export of checkpoints to GGUF, llama.cpp's file format. Needs the `gguf` extra, but only once it is used."""

from .api import export_gguf
from .result import ExportResult, ExportType, Verification

__all__ = ["ExportResult", "ExportType", "Verification", "export_gguf"]
