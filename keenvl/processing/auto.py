"""Where `keenvl ocr` imports `AutoProcessor` from."""

from keenvl.integrations.auto_processor import AutoProcessor

__all__ = ["AutoProcessor"]
