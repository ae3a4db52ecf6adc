"""A processor for a random model, made without a download, with a vocabulary of the model's size."""

import json
import random
import re
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import keenvl

END = "<|end|>"
PLACEHOLDERS = {  # in a picture's order, by the field of the config that has the id
    "ernie4_5_vl_moe": {
        "image_start_token_id": "<|IMAGE_START|>",
        "image_token_id": "<|IMAGE_PLACEHOLDER|>",
        "image_end_token_id": "<|IMAGE_END|>",
        "video_start_token_id": "<|VIDEO_START|>",
        "video_end_token_id": "<|VIDEO_END|>",
    },
    **{
        model_type: {
            "vision_start_token_id": "<|vision_start|>",
            "image_token_id": "<|image_pad|>",
            "vision_end_token_id": "<|vision_end|>",
            "video_token_id": "<|video_pad|>",
        }
        for model_type in ("qwen3_vl", "qwen3_vl_moe")
    },
}
TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {% for item in message.content %}"
    "{{ 'PICTURE' if item.type == 'image' else item.text }}{% endfor %}\n{% endfor %}assistant:"
)


def _pieces() -> Iterator[str]:
    """The words and punctuation of transformers' source, the commonest first, and then Chinese words without end."""
    files = sorted(Path(transformers.__file__).parent.rglob("*.py"))[::3]
    text = "".join(file.read_text(encoding="utf-8") for file in files)
    for piece, _ in Counter(re.findall(r" ?[A-Z]?[a-z]{1,14}| ?[^\w\s]{1,4}|\s{1,16}", text)).most_common():
        word = piece.strip()
        yield from (piece, word, f" {word}", word.title(), f" {word.title()}", word.upper(), f"_{word}", f".{word}")
    draw = random.Random(0)
    while True:
        yield "".join(chr(0x4E00 + int(draw.expovariate(1 / 800)) % 20000) for _ in range(draw.randint(1, 3)))


def _tokenizer(size: int, special: dict[int, str]) -> Any:
    """A real vocabulary's size and kinds of token decide what a schema's mask costs."""
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokens = dict.fromkeys(sorted(as_bytes.alphabet()))
    for piece in filter(None, _pieces()):
        if len(tokens) == size - len(special):
            break
        tokens[as_bytes.pre_tokenize_str(piece)[0][0]] = None
    ordinary = iter(tokens)
    vocabulary = {special.get(index) or next(ordinary): index for index in range(size)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], ignore_merges=True))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(list(special.values()))
    return transformers.TokenizersBackend(tokenizer_object=tokenizer, eos_token=END, pad_token=END)


def offline_processor(config: Any) -> Any:
    if config.model_type not in PLACEHOLDERS:
        raise ValueError(f"There is an offline processor for {', '.join(PLACEHOLDERS)}, not for {config.model_type}.")
    special = {getattr(config, field): token for field, token in PLACEHOLDERS[config.model_type].items()}
    template = TEMPLATE.replace("PICTURE", "".join(list(special.values())[:3]))
    tokenizer = _tokenizer(config.text_config.vocab_size, special | {2: END})
    pictures = {"patch_size": config.vision_config.patch_size, "min_pixels": 32**2, "max_pixels": 2048**2}
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        Path(folder, "preprocessor_config.json").write_text(json.dumps(pictures))
        return keenvl.AutoProcessor.from_pretrained(folder, tokenizer=tokenizer, chat_template=template)
