"""The architectures that can be exported, by the `model_type` in their config."""

from typing import Any

from ..declaration import Architecture
from .embedding_gemma import EMBEDDING_GEMMA
from .ernie import ERNIE
from .gemma import GEMMA, GEMMA2, GEMMA3, GEMMA3_TEXT
from .gemma3n import GEMMA3N, GEMMA3N_TEXT
from .gemma4 import GEMMA4, GEMMA4_ASSISTANT, GEMMA4_TEXT, UNIFIED, UNIFIED_ASSISTANT, UNIFIED_TEXT
from .lighton_ocr import LIGHTON_OCR
from .qwen3_5 import QWEN3_5, QWEN3_5_MOE
from .qwen3_vl import QWEN3_VL, QWEN3_VL_MOE
from .smolvlm import SMOLVLM, SMOLVLM2

_BY_MODEL_TYPE = {
    "gemma": GEMMA,
    "gemma2": GEMMA2,
    "gemma3": GEMMA3,
    "gemma3_text": GEMMA3_TEXT,
    "gemma3n": GEMMA3N,
    "gemma3n_text": GEMMA3N_TEXT,
    "gemma4": GEMMA4,
    "gemma4_text": GEMMA4_TEXT,
    "gemma4_assistant": GEMMA4_ASSISTANT,
    "gemma4_unified": UNIFIED,
    "gemma4_unified_text": UNIFIED_TEXT,
    "gemma4_unified_assistant": UNIFIED_ASSISTANT,
    "qwen3_vl": QWEN3_VL,
    "qwen3_vl_moe": QWEN3_VL_MOE,
    "qwen3_5": QWEN3_5,
    "qwen3_5_moe": QWEN3_5_MOE,
    "lighton_ocr": LIGHTON_OCR,
    "idefics3": SMOLVLM,
    "smolvlm": SMOLVLM2,
    "ernie4_5_moe_vl": ERNIE,
    "ernie4_5_vl_moe": ERNIE,
}
# These share their model_type with another model.
_BY_CLASS = {"gemma3textmodel": EMBEDDING_GEMMA, "lightonocrforconditionalgeneration": LIGHTON_OCR}


def find_architecture(config: dict[str, Any], text_only: bool) -> Architecture:
    model_type = str(config.get("model_type"))
    class_name = str((config.get("architectures") or ["no class"])[0])
    architecture = _BY_CLASS.get(class_name.lower()) or _BY_MODEL_TYPE.get(model_type)
    if architecture is None:
        raise ValueError(
            f"Cannot export the architecture {model_type!r} ({class_name}). Known: {', '.join(_BY_MODEL_TYPE)}."
        )
    if architecture is ERNIE and not text_only:
        raise ValueError(
            "llama.cpp cannot run ERNIE-4.5-VL's vision tower or vision experts. "
            "Pass --text-only (text_only=True) to export its text experts as ernie4_5-moe."
        )
    return architecture
