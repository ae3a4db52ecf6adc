"""Letting transformers read a config that an editor saved with a byte-order mark, or as UTF-16.

`AutoConfig` reads config.json before it knows the family, so this cannot be a method of our own configs.
"""

import json
import os
from pathlib import Path
from typing import Any

from transformers import GenerationConfig, PreTrainedConfig

_STOCK_READERS = {owner: vars(owner)["_dict_from_json_file"] for owner in (PreTrainedConfig, GenerationConfig)}


def _read(cls: Any, json_file: str | os.PathLike) -> Any:
    values = json.loads(Path(json_file).read_bytes())  # from bytes, `json` detects the encoding
    return cls._decode_special_floats(values) if issubclass(cls, PreTrainedConfig) else values


def install_readers() -> None:
    for owner in _STOCK_READERS:
        owner._dict_from_json_file = classmethod(_read)


def remove_readers() -> None:
    for owner, reader in _STOCK_READERS.items():
        owner._dict_from_json_file = reader
