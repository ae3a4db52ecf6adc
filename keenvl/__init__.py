"""Vision-language models behind the ordinary transformers API.

Importing the package makes transformers' Auto classes and pipeline give keenvl's classes.
"""

from keenvl.engine.api import Engine
from keenvl.export import export_gguf
from keenvl.integrations.auto import register, unregister
from keenvl.integrations.auto_processor import AutoProcessor
from keenvl.integrations.lora import lora_config
from keenvl.ocr.api import ocr
from keenvl.processing import (
    Collator,
    MediaError,
    MediaLimits,
    Video,
    load_image,
    load_pages,
    load_video,
)
from keenvl.version import __version__ as __version__

__all__ = [
    "AutoProcessor",
    "Collator",
    "Engine",
    "MediaError",
    "MediaLimits",
    "Video",
    "export_gguf",
    "load_image",
    "load_pages",
    "load_video",
    "lora_config",
    "ocr",
    "register",
    "unregister",
]

register()
