"""The same picture or sound as llama.cpp takes it, and as transformers does.

Pictures have a size that neither side resizes. Prompts have the delimiters that llama.cpp puts around the media.
"""

import base64
import io
import wave
from dataclasses import dataclass

import numpy as np
import torch
import transformers
from PIL import Image

from keenvl.export.llama_server import serve

from .comparison import distance

BEFORE, AFTER = "the fox", "the total"


@dataclass
class Media:
    file: bytes
    tokens: list[str]
    inputs: dict
    flags: tuple = ()


def picture(width, height):
    pixels = np.random.default_rng(0).integers(0, 256, (height, width, 3), dtype=np.uint8)
    return Image.fromarray(pixels)


def _png(image):
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()


def _pixels(tiny, image, **settings):
    return dict(tiny.image_processor(image, return_tensors="pt", **settings))


def gemma3_picture(tiny):
    image = picture(*[tiny.image_processor.size["height"]] * 2)
    count = getattr(tiny.model.config, "mm_tokens_per_image", 256)
    tokens = ["<start_of_image>", *["<image_soft_token>"] * count, "<end_of_image>"]
    return Media(_png(image), tokens, {"pixel_values": _pixels(tiny, image)["pixel_values"]})


def gemma4_picture(tiny):
    image = picture(36, 24)
    inputs = _pixels(tiny, image, do_resize=False)
    del inputs["num_soft_tokens_per_image"]
    return Media(_png(image), ["<|image>", *["<|image|>"] * 6, "<image|>"], inputs, ("--image-min-tokens", "1"))


def gemma4_sound(tiny):
    time = np.arange(16000) / 16000
    signal = 0.3 * np.sin(2 * np.pi * 400 * time * (1 + time)) + np.random.default_rng(0).normal(0, 0.05, len(time))
    samples = (signal * 32768).astype(np.int16)
    file = io.BytesIO()
    with wave.open(file, "wb") as sound:
        sound.setparams((1, 2, 16000, 0, "NONE", ""))
        sound.writeframes(samples.tobytes())
    inputs = transformers.Gemma4AudioFeatureExtractor()([samples.astype(np.float32) / 32768], return_tensors="pt")
    return Media(file.getvalue(), ["<|audio>", *["<|audio|>"] * 25, "<audio|>"], dict(inputs))


def qwen_picture(tiny):
    # The size of the table of positions, which build 9222 stretches otherwise than transformers does.
    image = picture(24, 24)
    tokens = ["<|vision_start|>", *["<|image_pad|>"] * 9, "<|vision_end|>"]
    return Media(_png(image), tokens, _pixels(tiny, image))


def lighton_picture(tiny):
    image = picture(32, 24)
    return Media(_png(image), ["<|im_start|>", *["<|image_pad|>"] * 12, "<|im_end|>"], _pixels(tiny, image))


def smolvlm_picture(tiny):
    """llama.cpp shows even a picture of one tile twice, as that tile and as the overview."""
    image, fake, slots = picture(32, 32), "<fake_token_around_image>", ["<image>"] * 4
    newlines = tiny.tokenizer.tokenize("\n\n")
    tokens = [fake, "<row_1_col_1>", *slots, *newlines, fake, "<global-img>", *slots, fake]
    return Media(_png(image), tokens, {"pixel_values": _pixels(tiny, image)["pixel_values"].repeat(1, 2, 1, 1, 1)})


def log_probabilities_after(media, model_path, mmproj_path):
    with serve(model_path, "--mmproj", mmproj_path, *media.flags) as server:
        marker = server.request("/props")["media_marker"]
        prompt = {"prompt_string": BEFORE + marker + AFTER, "multimodal_data": [base64.b64encode(media.file).decode()]}
        return server.log_probabilities(prompt)


@torch.no_grad()
def media_distance(tiny, media, model_path, mmproj_path):
    actual = log_probabilities_after(media, model_path, mmproj_path)
    tokenizer, config = tiny.tokenizer, tiny.model.config
    middle = tokenizer.convert_tokens_to_ids(media.tokens)
    ids = torch.tensor([tokenizer.encode(BEFORE) + middle + tokenizer.encode(AFTER, add_special_tokens=False)])
    kinds = {"gemma3": "token_type_ids"} | dict.fromkeys(["gemma4", "qwen3_vl", "qwen3_5"], "mm_token_type_ids")
    key = kinds.get(config.model_type.removesuffix("_moe"))
    marks = {key: (ids == config.image_token_id).long()} if key else {}
    return distance(actual, tiny.model(input_ids=ids, **media.inputs, **marks).logits[0, -1])
