"""Reads a checkpoint's processor files, from a folder or the Hub, without running any of its code."""

import json
import os
import tempfile
from functools import cached_property
from pathlib import Path
from typing import Any

from transformers import TokenizersBackend
from transformers.utils import CHAT_TEMPLATE_DIR, cached_file, list_repo_templates, resolve_revision

from keenvl.configuration.conventions import HUB_OPTIONS, text_of
from keenvl.configuration.description import context_of

TOKENIZER_FILES = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
# Alternatives, best first.
VOCABULARY_FILES = (("tokenizer.json",), ("tokenizer.model",), ("vocab.json", "merges.txt"))


class Checkpoint:
    def __init__(self, name_or_path: str | os.PathLike, options: dict[str, Any]) -> None:
        """Of `options`, only the HUB_OPTIONS are read."""
        self.name = os.fspath(name_or_path)
        self._is_local = Path(self.name).is_dir()
        looks_like_path = Path(self.name).is_absolute() or self.name.startswith(".") or Path(self.name).exists()
        if looks_like_path and not self._is_local:
            raise OSError(f"{self.name} is not a folder. Give a checkpoint's folder, or its name on the Hub.")
        self._hub = {key: options[key] for key in HUB_OPTIONS if options.get(key) is not None}
        # Pin the commit, so that every file comes from the same one.
        self._hub["revision"] = resolve_revision(self.name, self._hub.get("revision"), **self._access)

    @property
    def _access(self) -> dict[str, Any]:
        return {"local_files_only": False} | {
            key: self._hub[key] for key in ("token", "local_files_only", "cache_dir") if key in self._hub
        }

    def find(self, filename: str) -> Path | None:
        path = cached_file(self.name, filename, **self._hub, _raise_exceptions_for_missing_entries=False)
        return Path(path) if path else None

    def read_text(self, filename: str) -> str | None:
        if (path := self.find(filename)) is None:
            return None
        try:
            return text_of(path.read_bytes())
        except UnicodeDecodeError as error:
            raise OSError(f"{path} is not UTF-8 text: {error}") from None

    def read_json(self, filename: str) -> dict[str, Any]:
        """A file's content, which is empty if there is no such file."""
        if (text := self.read_text(filename)) is None:
            return {}
        try:
            content = json.loads(text, parse_float=_number)
        except json.JSONDecodeError as error:
            raise OSError(f"{filename} in {self.name} is not valid JSON: {error}") from None
        if not isinstance(content, dict):
            raise OSError(f"{filename} in {self.name} must hold a JSON object, not {type(content).__name__}.")
        return content

    @cached_property
    def model_config(self) -> dict[str, Any]:
        return self.read_json("config.json")

    @cached_property
    def processor_config(self) -> dict[str, Any]:
        return self.read_json("processor_config.json")

    @cached_property
    def image_settings(self) -> dict[str, Any]:
        settings = self.processor_config.get("image_processor") or self.read_json("preprocessor_config.json")
        if not settings:
            raise OSError(f"{self.name} has no picture settings in preprocessor_config.json or processor_config.json.")
        return settings

    @cached_property
    def video_settings(self) -> dict[str, Any]:
        return self.processor_config.get("video_processor") or self.read_json("video_preprocessor_config.json")

    @cached_property
    def processor_class(self) -> str | None:
        """The class that the checkpoint names."""
        named = self.processor_config.get("processor_class")
        return named or self.read_json("preprocessor_config.json").get("processor_class")

    @property
    def context_length(self) -> int | None:
        text_config = self.model_config.get("text_config") or self.model_config
        stated = text_config.get("max_position_embeddings")
        return self.processor_config.get("context_length") or (stated and context_of(text_config))

    def chat_template(self) -> str | dict[str, str] | None:
        """The processor's own template, if it has one apart from the tokenizer's."""
        default = self.read_text("chat_template.jinja") or self.read_json("chat_template.json").get("chat_template")
        default = default or self.processor_config.get("chat_template")
        if self._is_local:
            folder = Path(self.name, self._hub.get("subfolder", ""), CHAT_TEMPLATE_DIR)
            names = [path.name for path in folder.glob("*.jinja") if path.is_file()]  # not a killed save's dead link
        else:
            names = list_repo_templates(self.name, revision=self._hub["revision"], **self._access)
        stems = [name.removesuffix(".jinja") for name in names]
        templates = {stem: self.read_text(f"{CHAT_TEMPLATE_DIR}/{stem}.jinja") for stem in stems} | {"default": default}
        return {name: text for name, text in templates.items() if text} if stems else default

    def load_tokenizer(self, tokenizer_type: type[TokenizersBackend], **options: Any) -> TokenizersBackend:
        """Load from clean copies of the files: transformers rejects a byte-order mark, and would keep `auto_map`."""
        vocabulary = next((names for names in VOCABULARY_FILES if all(map(self.find, names))), None)
        if vocabulary is None:
            raise OSError(f"{self.name} has no tokenizer: it needs tokenizer.json or tokenizer.model.")
        configs = {name: self.read_json(name) for name in TOKENIZER_FILES}
        settings = configs["tokenizer_config.json"]
        settings.pop("auto_map", None)
        for key in ("additional_special_tokens", "model_max_length"):
            if settings.get(key) is None:
                settings.pop(key, None)
        if not isinstance(length := settings.get("model_max_length", 0), int | float):
            raise OSError(f"tokenizer_config.json in {self.name} gives model_max_length as {length!r}, not a number.")
        for token, index in configs["added_tokens.json"].items():
            if not isinstance(index, int):
                raise OSError(f"added_tokens.json in {self.name} gives {token} the id {index!r}, which is no integer.")
        sentencepiece_model = self.find("tokenizer.model")

        with tempfile.TemporaryDirectory() as folder:
            for name, content in configs.items():
                Path(folder, name).write_text(json.dumps(content), encoding="utf-8")
            for name in vocabulary:
                if name == "tokenizer.model" and sentencepiece_model:
                    Path(folder, name).write_bytes(_checked_sentencepiece(sentencepiece_model))
                else:
                    Path(folder, name).write_text(self.read_text(name) or "", encoding="utf-8")
            try:
                tokenizer = tokenizer_type.from_pretrained(folder, **options)
            except Exception as error:  # The tokenizers library raises bare Exceptions.
                raise OSError(f"Cannot load the tokenizer from {vocabulary[0]} in {self.name}: {error}") from error

        tokenizer.name_or_path = tokenizer.init_kwargs["name_or_path"] = self.name
        tokenizer.vocab_file = sentencepiece_model and str(sentencepiece_model)
        # The file is often stale where a newer one lists the added tokens, and transformers then leaves it unread.
        is_superseded = "added_tokens_decoder" in settings
        for token, expected in {} if is_superseded else configs["added_tokens.json"].items():
            # Added tokens are numbered in turn, so a gap in the file would shift every later id.
            if (found := tokenizer.convert_tokens_to_ids(token)) != expected:
                raise OSError(
                    f"added_tokens.json in {self.name} gives {token} the id {expected}, "
                    f"but {vocabulary[0]} and the tokens before it put it at {found}."
                )
        return tokenizer


def _number(text: str) -> int | float:
    """Some tools write 14 as 14.0."""
    number = float(text)
    return int(number) if number.is_integer() else number


def _checked_sentencepiece(path: Path) -> bytes:
    """transformers takes a broken model for a tiktoken file, and then asks for that library."""
    try:
        import sentencepiece
    except ImportError as error:
        raise ImportError(f"Reading {path} needs `pip install sentencepiece protobuf`.") from error
    try:
        sentencepiece.SentencePieceProcessor(model_file=str(path))
    except (RuntimeError, OSError):
        raise OSError(f"{path} is not a SentencePiece model. It may be cut short, or a Git LFS pointer.") from None
    return path.read_bytes()
