"""`export_gguf`: check the request, plan both files, write them, and say how to run them."""

import importlib.util
import os
import shlex
from pathlib import Path
from typing import get_args

from .result import ExportResult, ExportType


def export_gguf(
    model: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    type: ExportType = "f16",
    adapter: str | os.PathLike[str] | None = None,
    text_only: bool = False,
    verify: bool = False,
) -> ExportResult:
    """Write a checkpoint as GGUF: the text model and, if it has a vision or audio tower, an mmproj file.

    Args:
        model: A checkpoint's folder, or its name on the Hugging Face Hub.
        out: The folder to write into. It is created if need be, and no file in it is replaced.
        type: How matrices are stored.
        adapter: The folder or Hub name of a PEFT LoRA adapter to merge on the way.
        text_only: Leave out the towers.
        verify: Run the result in the `llama-server` on the PATH and compare it with transformers.

    Raises:
        ValueError: The checkpoint or adapter cannot be exported faithfully. The message names the cause.
        OSError: A file is missing or in the way, the disk is too small, or llama.cpp cannot be run.
        ImportError: The `gguf` extra is not installed.
    """
    if type not in get_args(ExportType):
        raise ValueError(f"Unknown type {type!r}. Choose from {', '.join(get_args(ExportType))}.")
    if importlib.util.find_spec("gguf") is None:
        raise ImportError('GGUF export needs `pip install "keenvl[gguf]"`.')
    # Imported late because these need gguf, and take seconds to load.
    from .architectures import find_architecture
    from .checkpoint import load_checkpoint
    from .files import Repository
    from .verify import check_verifiable, compare_with_transformers
    from .writer import tower_type, write_files

    source = Repository(model)
    architecture = find_architecture(source.config(), text_only)
    if verify:
        check_verifiable(architecture, source.config())
    checkpoint = load_checkpoint(source, architecture, None if adapter is None else Repository(adapter), text_only)
    text, mmproj = architecture.plan(checkpoint)

    folder = Path(out).expanduser()
    model_path = folder / f"{checkpoint.name}-{type}.gguf"
    mmproj_path = None
    files = {model_path: (text, type)}
    command = ["llama-server", *architecture.model_flags, str(model_path)]
    if mmproj:
        mmproj_path = folder / f"mmproj-{checkpoint.name}-{tower_type(type)}.gguf"
        files[mmproj_path] = (mmproj, tower_type(type))
        command += ["--mmproj", str(mmproj_path), *mmproj.flags]
    write_files(files)

    return ExportResult(
        model=model_path,
        mmproj=mmproj_path,
        command=shlex.join(command),
        notes=tuple(checkpoint.notes),
        verification=compare_with_transformers(checkpoint, architecture, model_path, mmproj_path) if verify else None,
    )
