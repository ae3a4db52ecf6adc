"""Writing planned files: all of them or none, one chunk of one tensor at a time."""

import filecmp
import math
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Stored
from gguf import GGUFValueType
from rich.console import Console
from rich.progress import DownloadColumn, Progress

from .declaration import Entry, Metadata, Plan, Precision
from .result import ExportType

_VALUE_TYPES = {
    bool: GGUFValueType.BOOL,
    int: GGUFValueType.UINT32,
    float: GGUFValueType.FLOAT32,
    str: GGUFValueType.STRING,
    list: GGUFValueType.ARRAY,
}


def tower_type(requested: ExportType) -> ExportType:
    """Towers are a small share of a model, and lose the most to four bits."""
    return "q8_0" if requested == "q4_0" else requested


def write_files(files: dict[Path, tuple[Plan, ExportType]]) -> None:
    """Write files that share a folder. After any failure or interruption, that folder is as it was before.

    Two types can have the same mmproj, so one that is there already is kept if it has the very bytes to be written.
    """
    folder = next(iter(files)).parent
    present = [path for path in files if os.path.lexists(path)]
    new = [path for path in files if path not in present]
    for path in present:
        if files[path][0].metadata["general.type"] != "mmproj" or not path.is_file():
            raise FileExistsError(f"{path} already exists. Remove it, or choose another folder.")
    size = sum(_size(entry, requested) for plan, requested in files.values() for entry in plan.tensors.values())

    with _folder(folder), tempfile.TemporaryDirectory(prefix=".partial-", dir=folder) as scratch:
        if size > (free := shutil.disk_usage(folder).free):
            raise OSError(f"The export needs {size / 1e9:.1f} GB, and {folder} has {free / 1e9:.1f} GB free.")
        console = Console(stderr=True)
        columns = (*Progress.get_default_columns(), DownloadColumn())
        with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
            task = progress.add_task("Writing GGUF", total=size)
            for path in present + new:
                _write(Path(scratch, path.name), *files[path], lambda written: progress.advance(task, written))
                if path in present and not filecmp.cmp(path, Path(scratch, path.name), shallow=False):
                    raise FileExistsError(f"{path} already exists, and differs. Remove it, or choose another folder.")

        with ExitStack() as undo:
            for path in new:
                # Claiming the name first fails if another program has taken it meanwhile.
                path.touch(exist_ok=False)
                undo.callback(path.unlink)
                Path(scratch, path.name).replace(path)
            undo.pop_all()


@contextmanager
def _folder(path: Path) -> Iterator[None]:
    """Create a folder, and remove the levels that were created if the work in it fails."""
    if path.exists() and not path.is_dir():
        raise NotADirectoryError(f"{path} is a file. The export needs a folder to write into.")
    created = [level for level in (path, *path.parents) if not level.exists()]
    try:
        path.mkdir(parents=True, exist_ok=True)
        yield
    except BaseException:
        for level in created:
            with suppress(OSError):
                level.rmdir()
        raise


def _write(path: Path, plan: Plan, requested: ExportType, advance: Callable[[int], None]) -> None:
    # GGUFWriter takes a tensor's data only whole, so it writes the header alone.
    _write_header(path, plan, requested)
    with path.open("ab") as file:
        for name, entry in plan.tensors.items():
            file.write(bytes(-file.tell() % gguf.GGUF_DEFAULT_ALIGNMENT))
            stored = _stored_type(entry, requested)
            for chunk in entry.tensor.chunks():
                advance(file.write(_encode(name, chunk, stored).data))
        file.write(bytes(-file.tell() % gguf.GGUF_DEFAULT_ALIGNMENT))


def _write_header(path: Path, plan: Plan, requested: ExportType) -> None:
    metadata: Metadata = plan.metadata | {
        "general.file_type": int(_file_type(plan, requested)),
        "general.quantization_version": gguf.GGML_QUANT_VERSION,
    }
    writer = gguf.GGUFWriter(path, metadata.pop("general.architecture"))
    for key, value in metadata.items():
        if value is not None:
            writer.add_key_value(key, value, _VALUE_TYPES[type(value)])
    for name, entry in plan.tensors.items():
        # Told that the data is bytes, the writer works out the shape in values.
        dtype = np.dtype(np.uint8 if entry.precision is Precision.NVFP4 else np.float32)
        writer.add_tensor_info(name, entry.tensor.shape, dtype, _size(entry, requested), _stored_type(entry, requested))
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()


def _file_type(plan: Plan, requested: ExportType) -> gguf.LlamaFileType:
    if any(entry.precision is Precision.NVFP4 for entry in plan.tensors.values()):
        return gguf.LlamaFileType.MOSTLY_NVFP4
    return gguf.LlamaFileType["ALL_F32" if requested == "f32" else f"MOSTLY_{requested.upper()}"]


def _stored_type(entry: Entry, requested: ExportType) -> Stored:
    shape, stored = entry.tensor.shape, Stored[requested.upper()]
    if entry.precision is Precision.NVFP4:
        return Stored.NVFP4
    if entry.precision is Precision.FLOAT16:
        return Stored.F16
    if stored is Stored.F32 or entry.precision is Precision.FLOAT32 or sum(size > 1 for size in shape) < 2:
        return Stored.F32
    if entry.precision is Precision.UNQUANTIZED or shape[-1] % gguf.GGML_QUANT_SIZES[stored][0]:
        return Stored.F16
    return Stored.Q8_0 if stored is Stored.Q4_0 and entry.precision is Precision.AT_LEAST_8_BITS else stored


def _size(entry: Entry, requested: ExportType) -> int:
    if entry.precision is Precision.NVFP4:
        return math.prod(entry.tensor.shape)
    return math.prod(gguf.quant_shape_to_byte_shape(entry.tensor.shape, _stored_type(entry, requested)))


def _encode(name: str, chunk: torch.Tensor, stored: Stored) -> np.ndarray:
    chunk = chunk.contiguous()
    if stored is Stored.NVFP4:
        return chunk.numpy()
    largest = max(abs(bound.item()) for bound in chunk.aminmax())
    # An infinite float32 is allowed: it is how a clip bound says that there is none.
    if math.isnan(largest) or (math.isinf(largest) and stored is not Stored.F32):
        raise ValueError(f"{name} holds {largest}. The checkpoint or adapter is damaged.")
    if stored not in (Stored.F32, Stored.BF16) and largest > torch.finfo(torch.float16).max:
        raise ValueError(f"{name} holds {largest:g}, which is too large for {stored.name}. Export as bf16 or f32.")
    return gguf.quantize(chunk.numpy(), stored)
