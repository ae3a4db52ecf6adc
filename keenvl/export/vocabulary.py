"""A checkpoint's tokenizer, stop tokens, chat template and sampling defaults, as GGUF metadata."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gguf import TokenType
from google.protobuf.message import DecodeError
from jinja2 import TemplateSyntaxError
from sentencepiece import sentencepiece_model_pb2
from transformers.utils.chat_template_utils import _compile_jinja_template

from .checkpoint import Checkpoint, listed
from .declaration import Metadata, require
from .files import Repository, number, whole_number

_SPACE = "▁"
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
_QWEN_SPLITS = {
    rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?{word}+|\p{{N}}| ?[^\s{letters}\p{{N}}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+": name
    for name, word, letters in (("qwen2", r"\p{L}", r"\p{L}"), ("qwen35", r"[\p{L}\p{M}]", r"\p{L}\p{M}"))
}
_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding", "mask_token": "mask"}
_SAMPLING = {
    "temperature": ("temp", number),
    "top_k": ("top_k", whole_number),
    "top_p": ("top_p", number),
    "min_p": ("min_p", number),
}
# Generation settings that GGUF has no key for, and the value at which each does nothing.
_UNWRITTEN: dict[str, Any] = {
    **dict.fromkeys(("num_beams", "typical_p"), 1),
    **dict.fromkeys(("no_repeat_ngram_size", "min_length", "min_new_tokens", "epsilon_cutoff", "eta_cutoff"), 0),
    **dict.fromkeys(("bad_words_ids", "begin_suppress_tokens", "sequence_bias", "stop_strings")),
}


@dataclass
class Vocabulary:
    """Tokens by id. Those of the base vocabulary have a score; added ones do not."""

    tokens: dict[int, str]
    types: dict[int, TokenType]
    scores: dict[int, float]
    merges: list[str] = field(default_factory=list)
    splitter: str | None = None
    """llama.cpp's name for a byte-level tokenizer's pre-tokenizer. None for one in SentencePiece's style."""
    settings: Metadata = field(default_factory=dict)

    def __len__(self) -> int:
        return max(self.tokens) + 1

    def id_of(self, token: str | None) -> int | None:
        return next((index for index, text in self.tokens.items() if text == token), None)

    def add(self, index: int, token: str, special: bool) -> None:
        index = whole_number(f"The id of {token}", index)
        if index in self.scores and not special and _SPACE in token:
            # A run of spaces. Merges reach it, and llama.cpp would print an added token's ▁ as it is.
            return
        self.tokens[index] = token
        if special or self.types.get(index) not in (TokenType.CONTROL, TokenType.UNKNOWN):
            self.types[index] = TokenType.CONTROL if special else TokenType.USER_DEFINED


def tokenizer_files(checkpoint: Checkpoint) -> Repository:
    return checkpoint.holding("tokenizer.json", "tokenizer.model")


def read_vocabulary(checkpoint: Checkpoint) -> Vocabulary:
    files = tokenizer_files(checkpoint)
    config = files.json("special_tokens_map.json") | files.json("tokenizer_config.json")
    # transformers prefers tokenizer.json too, and it is the one that fine-tuning keeps up to date.
    if files.has("tokenizer.json"):
        try:
            vocabulary = _from_tokenizer_json(
                files.json("tokenizer.json"), checkpoint.holding("tokenizer.model"), config
            )
        except (KeyError, TypeError) as error:
            raise ValueError(f"{files.folder / 'tokenizer.json'} is not a tokenizer: {error!r}") from error
    elif files.has("tokenizer.model"):
        vocabulary = _from_sentencepiece(files, config)
    else:
        raise FileNotFoundError(f"{files.folder} has neither tokenizer.json nor tokenizer.model.")
    for index, added in (config.get("added_tokens_decoder") or {}).items():
        vocabulary.add(int(index), added["content"], added.get("special", False))
    for key, role in _ROLES.items():
        vocabulary.settings.setdefault(f"{role}_token_id", vocabulary.id_of(_spelling(config.get(key))))
    return vocabulary


def tokenizer_metadata(
    checkpoint: Checkpoint, vocabulary: Vocabulary, rows: int, model: str | None = None, shown: Collection[str] = ()
) -> Metadata:
    """The metadata for an embedding table of `rows` rows. Special tokens in `shown` appear in llama.cpp's output."""
    if len(vocabulary.scores) > rows:
        raise ValueError(f"The tokenizer has {len(vocabulary.scores)} tokens, but the model has only {rows}.")
    model = model or ("gpt2" if vocabulary.splitter else "llama")
    if model != "llama" and not vocabulary.merges:
        raise ValueError(f"llama.cpp needs this model's merges, from a tokenizer.json that {checkpoint.name} lacks.")
    # Added tokens beyond the table, which the model could never read or write, fall away here.
    tokens = [vocabulary.tokens.get(index, f"[PAD{index}]") for index in range(rows)]
    types = [
        int(TokenType.USER_DEFINED if token in shown else vocabulary.types.get(index, TokenType.UNUSED))
        for index, token in enumerate(tokens)
    ]
    lowest = min(vocabulary.scores.values()) - 1
    generation = checkpoint.holding("generation_config.json").json("generation_config.json")
    settings = {
        "model": model,
        "pre": vocabulary.splitter,
        "tokens": tokens,
        "token_type": types,
        "scores": [vocabulary.scores.get(index, lowest) for index in range(rows)] if model == "llama" else None,
        "merges": None if model == "llama" else vocabulary.merges,
        "suppress_tokens": _token_ids("suppress_tokens", generation.get("suppress_tokens")) or None,
        **vocabulary.settings,
        **_stop_tokens(checkpoint, generation, vocabulary.settings["eos_token_id"]),
    }
    return (
        {f"tokenizer.ggml.{key}": value for key, value in settings.items()}
        | {"tokenizer.chat_template": _chat_template(checkpoint)}
        | {f"general.sampling.{key}": value for key, value in _sampling(checkpoint, generation).items()}
    )


def _sampling(checkpoint: Checkpoint, generation: dict[str, Any]) -> Metadata:
    settings = {
        key: convert(setting, generation[setting])
        for setting, (key, convert) in _SAMPLING.items()
        if generation.get("do_sample") and generation.get(setting) is not None
    }
    # transformers applies this to greedy decoding too, and to the whole context. llama.cpp's default is 64 tokens.
    if (penalty := generation.get("repetition_penalty")) not in (None, 1):
        settings["penalty_repeat"] = number("repetition_penalty", penalty)
        settings["penalty_last_n"] = checkpoint.text_config.max_position_embeddings
    if lost := [name for name, neutral in _UNWRITTEN.items() if (generation.get(name) or neutral) != neutral]:
        checkpoint.notes.append(f"GGUF has no place for {', '.join(lost)} of generation_config.json.")
    return settings


def _from_tokenizer_json(content: dict[str, Any], original: Repository, config: dict[str, Any]) -> Vocabulary:
    model, added_tokens = content["model"], content.get("added_tokens", ())
    require("the tokenizer's model", model["type"], "BPE")
    if model.get("ignore_merges") and model.get("byte_fallback"):
        # How transformers saves a SentencePiece model with user-defined pieces. Only the original has their types.
        vocabulary = _converted_from(original, config, model["vocab"])
        whole = {(i, token) for i, token in vocabulary.tokens.items() if vocabulary.types[i] is not TokenType.NORMAL}
        added_tokens = [added for added in added_tokens if (added["id"], added["content"]) not in whole]
    else:
        vocabulary = _from_merges(content)
    for added in added_tokens:
        vocabulary.add(added["id"], added["content"], added["special"])

    templates = [step["single"] for step in _steps(content.get("post_processor")) if "single" in step]
    template = templates[0] if templates else [{}]
    for role, item in (("bos", template[0]), ("eos", template[-1])):
        vocabulary.settings[f"add_{role}_token"] = "SpecialToken" in item
        if "SpecialToken" in item:
            vocabulary.settings[f"{role}_token_id"] = vocabulary.id_of(item["SpecialToken"]["id"])
    return vocabulary


def _converted_from(files: Repository, config: dict[str, Any], ids: dict[str, int]) -> Vocabulary:
    """The vocabulary of the tokenizer.model in `files`, which must have the pieces `ids`."""
    if files.has("tokenizer.model"):
        vocabulary = _from_sentencepiece(files, config)
        pieces = {index: token.replace(_SPACE, " ") for token, index in ids.items()}
        if pieces == {index: vocabulary.tokens[index].replace(_SPACE, " ") for index in vocabulary.scores}:
            return vocabulary
    raise ValueError(
        "llama.cpp would silently ignore the tokenizer's ignore_merges=True. "
        f"Put the tokenizer.model that its tokenizer.json was made from in {files.folder}."
    )


def _from_merges(content: dict[str, Any]) -> Vocabulary:
    model = content["model"]
    require("the tokenizer's ignore_merges", bool(model.get("ignore_merges")), False)
    tokens = {whole_number("A token's id", index): token for token, index in model["vocab"].items()}
    pairs = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
    # llama.cpp's SentencePiece joins whichever pair gives the best-scoring token, so a merge's rank is a score.
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(pairs)))}
    if stray := ranks.keys() - model["vocab"].keys():
        raise ValueError(f"The tokenizer has merges for tokens that it lacks: {listed(stray)}.")
    has_bytes = bool(model.get("byte_fallback"))
    vocabulary = Vocabulary(
        tokens,
        types={i: TokenType.BYTE if has_bytes and _BYTE.fullmatch(t) else TokenType.NORMAL for i, t in tokens.items()},
        scores={index: -float(ranks.get(token, len(pairs))) for index, token in tokens.items()},
        merges=[" ".join(pair) for pair in pairs],
    )
    steps = [*_steps(content.get("normalizer")), *_steps(content.get("pre_tokenizer"))]
    if has_bytes:
        vocabulary.settings["add_space_prefix"] = _adds_space_prefix(steps)
    else:
        vocabulary.splitter = _splitter(steps)
    return vocabulary


def _steps(stage: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
    if stage and stage["type"] == "Sequence":
        for step in stage.get("normalizers") or stage.get("pretokenizers") or stage.get("processors") or ():
            yield from _steps(step)
    elif stage:
        yield stage


def _adds_space_prefix(steps: list[dict[str, Any]]) -> bool:
    for step in steps:
        # Splitting at spaces does nothing once they have been replaced.
        on_spaces = step["type"] in ("Replace", "Split") and step["pattern"] == {"String": " "}
        if not (on_spaces or step["type"] in ("Prepend", "Metaspace")):
            raise ValueError(f"llama.cpp would silently ignore the tokenizer's {step['type']} step.")
    return any(step["type"] == "Prepend" or step.get("prepend_scheme", "never") != "never" for step in steps)


def _splitter(steps: list[dict[str, Any]]) -> str:
    # NFC changes only text with decomposed accents, which Qwen's tokenizer would otherwise be refused for.
    match [step for step in steps if step["type"] != "NFC"]:
        case [{"type": "Split", "pattern": {"Regex": pattern}}, {"type": "ByteLevel", "add_prefix_space": False}] if (
            pattern in _QWEN_SPLITS
        ):
            return _QWEN_SPLITS[pattern]
        case [{"type": "Digits", "individual_digits": True}, {"type": "ByteLevel", "add_prefix_space": False}]:
            return "smollm"
        case [{"type": "ByteLevel", "add_prefix_space": False}]:
            return "gpt-2"
    raise ValueError(f"llama.cpp has no pre-tokenizer like this tokenizer's: {steps}")


def _from_sentencepiece(files: Repository, config: dict[str, Any]) -> Vocabulary:
    model = sentencepiece_model_pb2.ModelProto()  # type: ignore[attr-defined]
    try:
        model.ParseFromString((files.folder / "tokenizer.model").read_bytes())
    except DecodeError as error:
        raise ValueError(f"{files.folder / 'tokenizer.model'} is not a SentencePiece model.") from error
    require("the tokenizer's model", model.trainer_spec.ModelType.Name(model.trainer_spec.model_type), "BPE")

    vocabulary = Vocabulary({}, {}, {})
    for index, piece in enumerate(model.pieces):
        # The two formats number token types alike. llama.cpp looks for user-defined tokens in the raw text.
        kind = vocabulary.types[index] = TokenType(piece.type)
        vocabulary.tokens[index] = piece.piece.replace(_SPACE, " ") if kind is TokenType.USER_DEFINED else piece.piece
        vocabulary.scores[index] = piece.score
    named = [value for key, value in config.items() if key.endswith("_token") and not key.startswith("add_")]
    special = {_spelling(token) for token in (*named, *(config.get("additional_special_tokens") or ()))}
    for token, index in files.json("added_tokens.json").items():
        vocabulary.add(index, token, token in special)
    vocabulary.settings = {
        "add_space_prefix": model.normalizer_spec.add_dummy_prefix,
        "add_bos_token": bool(config.get("add_bos_token")),
        "add_eos_token": bool(config.get("add_eos_token")),
    }
    return vocabulary


def _spelling(token: str | dict[str, Any] | None) -> str | None:
    return token["content"] if isinstance(token, dict) else token


def _token_ids(setting: str, value: Any) -> list[int]:
    ids = value if isinstance(value, list) else [value]
    return [whole_number(setting, index) for index in ids if index is not None]


def _stop_tokens(checkpoint: Checkpoint, generation: dict[str, Any], eos: int | None) -> Metadata:
    """llama.cpp stops at three tokens that a file can name, and at a few more that it knows by their spelling."""
    configs = (checkpoint.config, checkpoint.text_config)
    candidates = (generation.get("eos_token_id"), *(getattr(config, "eos_token_id", None) for config in configs))
    configured = _token_ids("eos_token_id", next((ids for ids in candidates if ids is not None), None))
    stops = list(dict.fromkeys(configured if eos is None else [eos, *configured]))
    if len(stops) > 3:
        raise ValueError(f"llama.cpp would silently ignore eos_token_id={stops[3:]}. It takes three stop tokens.")
    # llama.cpp also writes `eot` into conversations, so a lone extra stop token becomes `eom`.
    roles = ("eos", "eot", "eom") if len(stops) == 3 else ("eos", "eom")
    return {f"{role}_token_id": index for role, index in zip(roles, stops, strict=False)}


def _chat_template(checkpoint: Checkpoint) -> str | None:
    for files in filter(None, (checkpoint.adapter, checkpoint.source)):
        if files.has("chat_template.jinja"):
            return _checked_template(files.text("chat_template.jinja"), files.folder / "chat_template.jinja")
        # The processor's template comes before the tokenizer's, since it is the one that places pictures.
        for name in ("chat_template.json", "processor_config.json", "tokenizer_config.json"):
            template = files.json(name).get("chat_template")
            if isinstance(template, list):
                template = next((entry["template"] for entry in template if entry["name"] == "default"), None)
            if template:
                return _checked_template(template, files.folder / name)
    return None


def _checked_template(template: Any, path: Path) -> str:
    if not isinstance(template, str) or not template.strip():
        raise ValueError(f"The chat template in {path} is empty, or is not text.")
    try:
        _compile_jinja_template(template)
    except TemplateSyntaxError as error:
        raise ValueError(f"The chat template in {path} has an error in line {error.lineno}: {error.message}") from error
    return template
