"""Reading the files of a checkpoint or an adapter, from a folder or from the Hub."""

import json
import math
import os
import re
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from safetensors import SafetensorError, safe_open

from keenvl.configuration.conventions import text_of

from .lazy import LazyTensor

_FLOATS = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


class Repository:
    """A folder of model files. From the Hub, the small files come at once and the weights when they are needed."""

    def __init__(self, location: str | os.PathLike[str]) -> None:
        self.folder = Path(location).expanduser()
        self.name = self.folder.resolve().name
        self._hub_name = None
        if self.folder.is_dir():
            return
        if self.folder.exists():
            raise NotADirectoryError(f"{location} is a file. Pass the folder that holds it.")
        if not (isinstance(location, str) and _HUB_NAME.fullmatch(location)):
            raise FileNotFoundError(f"There is no folder {location}.")
        self._hub_name = location
        self.folder = self._download(["*.json", "*.jinja", "*.model"])

    def has(self, name: str) -> bool:
        return (self.folder / name).is_file()

    def text(self, name: str) -> str:
        try:
            return text_of((self.folder / name).read_bytes())
        except UnicodeDecodeError as error:
            raise ValueError(f"{self.folder / name} is not UTF-8: {error}") from error

    def json(self, name: str, kind: type = dict) -> Any:
        """A JSON file's content, or an empty one if there is no such file."""
        if not self.has(name):
            return kind()
        try:
            content = json.loads(self.text(name))
        except json.JSONDecodeError as error:
            raise ValueError(f"{self.folder / name} is not valid JSON: {error}") from error
        if not isinstance(content, kind):
            raise ValueError(f"{self.folder / name} should hold a JSON {'object' if kind is dict else 'array'}.")
        return content

    def config(self) -> dict[str, Any]:
        is_model = self.has("config.json") and any(self.folder.glob("model*.safetensors"))
        # On the Hub, transformers reads an adapter's base and not the weights beside it, which may be merged already.
        if self.has("adapter_config.json") and (self._hub_name or not is_model):
            base = self.json("adapter_config.json").get("base_model_name_or_path") or "its base model"
            raise ValueError(f"{self.folder} is an adapter. Export {base}, with this as --adapter.")
        if not self.has("config.json"):
            raise FileNotFoundError(f"{self.folder} has no config.json.")
        return self.json("config.json")

    def tensors(self, name: str = "model.safetensors") -> dict[str, LazyTensor]:
        """The tensors of a safetensors file, or of the shards that stand for it."""
        index = self.json(f"{name}.index.json").get("weight_map", {})
        files = [name] if self.has(name) or not index else sorted(set(index.values()))
        if self._hub_name:
            self._download(files)
        tensors: dict[str, LazyTensor] = {}
        for file in files:
            if not self.has(file):
                raise FileNotFoundError(f"{self.folder} has no {file}. Only safetensors weights can be exported.")
            tensors |= _open_tensors(self.folder / file)
        return tensors

    def _download(self, patterns: list[str]) -> Path:
        assert self._hub_name
        try:
            return Path(snapshot_download(self._hub_name, allow_patterns=patterns))
        except OSError as error:
            reason = str(error).strip().splitlines()[0]
            raise OSError(f"{self._hub_name} is not a folder, and the Hub did not supply it: {reason}") from error


def number(setting: str, value: Any) -> float:
    """A value from a JSON file. llama.cpp would misread it, or stop, if its stored type followed its spelling."""
    if isinstance(value, bool) or not isinstance(value, int | float) or not math.isfinite(value):
        raise ValueError(f"{setting} must be a number, not {value!r}.")
    return float(value)


def whole_number(setting: str, value: Any) -> int:
    if not number(setting, value).is_integer() or value < 0:
        raise ValueError(f"{setting} must be a whole number, not {value!r}.")
    return int(value)


def _open_tensors(path: Path) -> dict[str, LazyTensor]:
    # safetensors checks the file, but does not read it here. It would either map all of it, which fails on a file
    # larger than memory, or read a whole tensor to return a few rows.
    try:
        safe_open(path, "pt", backend="pread")
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged or incomplete: {error}") from error
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        data_start = file.tell()
    header.pop("__metadata__", None)
    return {name: _stored(path, data_start, **described) for name, described in header.items()}


def _stored(path: Path, data_start: int, dtype: str, shape: list[int], data_offsets: list[int]) -> LazyTensor:
    rows, *row_shape = shape or [1]
    begin, end = data_offsets
    row_bytes = (end - begin) // max(rows, 1)

    def read(start: int, stop: int) -> torch.Tensor:
        data = torch.empty((stop - start) * row_bytes, dtype=torch.uint8)
        with path.open("rb") as file:
            file.seek(data_start + begin + start * row_bytes)
            if file.readinto(data.numpy().data) != len(data):
                raise OSError(f"{path} was cut short during the export.")
        values = data.view(_FLOATS[dtype]).float() if dtype in _FLOATS else data
        return values.reshape(stop - start, *row_shape)

    return LazyTensor((rows, *row_shape), read, "F32" if dtype in _FLOATS else dtype)
