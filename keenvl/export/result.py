"""The public types of an export."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

ExportType = Literal["f32", "f16", "bf16", "q8_0", "q4_0"]


@dataclass(frozen=True)
class Verification:
    """How llama.cpp's results for a sample text compare with those of transformers in float32."""

    distance: float
    """The largest difference in a log-probability or, for an embedding model, in the unit-length embedding."""
    kl_divergence: float | None
    """The mean KL divergence of the next-token distributions. None for an embedding model."""
    same_tokens: bool
    """Whether llama.cpp splits the text into the same tokens."""
    mmproj_loads: bool | None
    """Whether this llama.cpp accepts the mmproj file. None if there is no such file."""


@dataclass(frozen=True)
class ExportResult:
    model: Path
    mmproj: Path | None
    command: str
    """The shell command that runs these files in llama.cpp."""
    notes: tuple[str, ...]
    """What was left out, and where llama.cpp is known to differ from transformers on this model."""
    verification: Verification | None
