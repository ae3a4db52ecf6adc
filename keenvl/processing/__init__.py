"""Media reading, and one processor a family."""

from keenvl.processing.collator import Collator
from keenvl.processing.ernie import Ernie4_5_VLProcessor
from keenvl.processing.gemma3 import Gemma3Processor
from keenvl.processing.gemma4 import Gemma4Processor
from keenvl.processing.lightonocr import LightOnOCRProcessor
from keenvl.processing.media.document import load_image, load_pages
from keenvl.processing.media.limits import MediaError, MediaLimits
from keenvl.processing.media.video import Video, load_video
from keenvl.processing.qwen3_vl import Qwen3VLProcessor
from keenvl.processing.smolvlm import Idefics3Processor
from keenvl.processing.smolvlm2 import SmolVLMProcessor

__all__ = [
    "Collator",
    "Ernie4_5_VLProcessor",
    "Gemma3Processor",
    "Gemma4Processor",
    "Idefics3Processor",
    "LightOnOCRProcessor",
    "MediaError",
    "MediaLimits",
    "Qwen3VLProcessor",
    "SmolVLMProcessor",
    "Video",
    "load_image",
    "load_pages",
    "load_video",
]
