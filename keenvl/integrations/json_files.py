"""Letting transformers read a config or shard index that an editor saved with a byte-order mark, or as UTF-16.

`AutoConfig` reads config.json before it knows the family, so this cannot be a method of our own configs.
"""

import json
import os
import tempfile
from pathlib import Path
from typing import Any

from transformers import GenerationConfig, PreTrainedConfig, modeling_utils
from transformers.utils.hub import get_checkpoint_shard_files

_STOCK_READERS = {owner: vars(owner)["_dict_from_json_file"] for owner in (PreTrainedConfig, GenerationConfig)}


def _load(file: str | os.PathLike) -> Any:
    try:
        return json.loads(Path(file).read_bytes())  # from bytes, `json` detects the encoding
    except ValueError as error:
        raise OSError(f"{file} is not a valid JSON file: {error}") from None


def _read(cls: Any, json_file: str | os.PathLike) -> Any:
    values = _load(json_file)
    return cls._decode_special_floats(values) if issubclass(cls, PreTrainedConfig) else values


def _find_shards(source: Any, index: str, **options: Any) -> Any:
    try:
        return get_checkpoint_shard_files(source, index, **options)
    except (json.JSONDecodeError, UnicodeDecodeError):
        values = _load(index)
    with tempfile.TemporaryDirectory() as folder:
        (plain := Path(folder, Path(index).name)).write_text(json.dumps(values), encoding="utf-8")
        return get_checkpoint_shard_files(source, plain, **options)


def install_readers() -> None:
    modeling_utils.get_checkpoint_shard_files = _find_shards
    for owner in _STOCK_READERS:
        owner._dict_from_json_file = classmethod(_read)


def remove_readers() -> None:
    modeling_utils.get_checkpoint_shard_files = get_checkpoint_shard_files
    for owner, reader in _STOCK_READERS.items():
        owner._dict_from_json_file = reader
