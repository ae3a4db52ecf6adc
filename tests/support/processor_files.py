"""Small tokenizers, chat templates and preprocessor files, laid out as each family publishes them."""

import io
import json
from pathlib import Path

import sentencepiece
import transformers
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers

CORPUS = [
    "User: What is the total due on this invoice? Assistant: The total is 81.50.",
    "Picture 1: describe the picture. Video 2: describe the video, and then compare the two.",
    "system user assistant: you are a helpful assistant that reads documents and answers questions.",
    "Hello world!  The quick brown fox jumps over the lazy dog in 3.5 seconds. 中文",
]
CLIP = {"image_mean": [0.48145466, 0.4578275, 0.40821073], "image_std": [0.26862954, 0.26130258, 0.27577711]}
HALVES = {"image_mean": [0.5, 0.5, 0.5], "image_std": [0.5, 0.5, 0.5]}

ERNIE_TEMPLATE = r"""
{%- set count = namespace(pictures=0, videos=0) -%}
<|begin_of_sentence|>
{%- for turn in messages -%}
  {{- {'user': 'User: ', 'assistant': '\nAssistant: '}.get(turn.role, '') -}}
  {%- for item in ([{'type': 'text', 'text': turn.content}] if turn.content is string else turn.content) -%}
    {%- if item.type == 'text' -%}
      {{- item.text -}}
    {%- elif item.type in ('image', 'image_url') -%}
      {%- set count.pictures = count.pictures + 1 -%}
      Picture {{ count.pictures }}:<|IMAGE_START|><|image@placeholder|><|IMAGE_END|>
    {%- elif item.type in ('video', 'video_url') -%}
      {%- set count.videos = count.videos + 1 -%}
      Video {{ count.videos }}:<|VIDEO_START|><|video@placeholder|><|VIDEO_END|>
    {%- endif -%}
  {%- endfor -%}
  {{- {'system': '\n', 'assistant': '<|end_of_sentence|>'}.get(turn.role, '') -}}
{%- endfor -%}
{%- if add_generation_prompt -%}
  {{- '\nAssistant: <think>' ~ ('' if enable_thinking | default(true) else '\n\n</think>\n\n') -}}
{%- endif -%}
""".strip()

SMOLVLM_TEMPLATE = r"""
<|im_start|>
{%- for turn in messages -%}
  {%- set items = [{'type': 'text', 'text': turn.content}] if turn.content is string else turn.content -%}
  {{- turn.role.title() ~ (':' if items[0].type == 'image' else ': ') -}}
  {%- for item in items -%}{{- '<image>' if item.type == 'image' else item.text -}}{%- endfor -%}
  {{- '<end_of_utterance>\n' -}}
{%- endfor -%}
{{- 'Assistant:' if add_generation_prompt -}}
""".strip()

CHATML_TURNS = r"""
{%- for turn in messages -%}
  {{- '<|im_start|>' ~ turn.role ~ '\n' -}}
  {%- for item in ([{'type': 'text', 'text': turn.content}] if turn.content is string else turn.content) -%}
    {{- markers.get(item.type, item.text) -}}
  {%- endfor -%}
  {{- '<|im_end|>\n' -}}
{%- endfor -%}
{{- '<|im_start|>assistant\n' if add_generation_prompt -}}
"""
QWEN_TEMPLATE = (
    "{%- set markers = {'image': '<|vision_start|><|image_pad|><|vision_end|>',"
    " 'video': '<|vision_start|><|video_pad|><|vision_end|>'} -%}" + CHATML_TURNS
)
LIGHTON_TEMPLATE = (
    "{%- set markers = {'image': '<|image_pad|>'} -%}"
    r"{{- '<|im_start|>system<|im_end|>\n' if messages[0].role != 'system' -}}" + CHATML_TURNS
)
GEMMA_TURNS = r"""
{{- bos_token -}}
{%- for turn in messages -%}
  {{- opening ~ ('model' if turn.role == 'assistant' else turn.role) ~ '\n' -}}
  {%- for item in ([{'type': 'text', 'text': turn.content}] if turn.content is string else turn.content) -%}
    {{- markers.get(item.type, item.text) -}}
  {%- endfor -%}
  {{- closing ~ '\n' -}}
{%- endfor -%}
{{- opening ~ 'model\n' if add_generation_prompt -}}
"""


def write_processor_files(family, folder):
    """Write the processor's files for a family, and return the special ids.

    Every id is under 512. A `config.json` that names the family is added only if the folder has none.
    """
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    write, config = {
        "ernie": (_write_ernie, {"model_type": "ernie4_5_moe_vl"}),
        "smolvlm": (_write_smolvlm, {"model_type": "idefics3"}),
        "smolvlm2": (_write_smolvlm2, {"model_type": "smolvlm"}),
        "qwen3_vl": (_write_qwen3_vl, {"model_type": "qwen3_vl"}),
        "gemma3": (_write_gemma3, {"model_type": "gemma3"}),
        "gemma4": (_write_gemma4, {"model_type": "gemma4"}),
        "qwen3_5": (_write_qwen3_vl, {"model_type": "qwen3_5"}),
        "lightonocr": (
            _write_lightonocr,
            {"model_type": "mistral3", "architectures": ["LightOnOCRForConditionalGeneration"]},
        ),
    }[family]
    if not (folder / "config.json").exists():
        _write_json(folder / "config.json", **config)
    return write(folder)


def _write_json(path, **content):
    path.write_text(json.dumps(content, indent=1), encoding="utf-8")


def _write_ernie(folder):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=model,
        model_type="bpe",
        vocab_size=420,
        byte_fallback=True,
        add_dummy_prefix=False,
        remove_extra_whitespaces=False,
        normalization_rule_name="identity",
        user_defined_symbols=[
            *"0123456789",
            *("<|begin_of_sentence|>", "<|end_of_sentence|>", "<mask:1>", "<think>", "</think>"),
        ],
        num_threads=1,
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    names = ["IMAGE_PLACEHOLDER", "LOC_0", "LOC_1", "IMAGE_START", "IMAGE_END", "VIDEO_START", "VIDEO_END"]
    ids = {name: 420 + offset for offset, name in enumerate(names)}
    _write_json(folder / "added_tokens.json", **{f"<|{name}|>": index for name, index in ids.items()})
    special = {
        "bos_token": "<s>",
        "eos_token": "</s>",
        "pad_token": "<unk>",
        "unk_token": "<unk>",
        "cls_token": "<|begin_of_sentence|>",
        "sep_token": "<|end_of_sentence|>",
        "mask_token": "<mask:1>",
    }
    _write_json(folder / "special_tokens_map.json", **special)
    _write_json(
        folder / "tokenizer_config.json",
        **special,
        additional_special_tokens=None,
        tokenizer_class="Ernie4_5_VLTokenizer",
        auto_map={"AutoTokenizer": ["processing_ernie4_5_vl.Ernie4_5_VLTokenizer", None]},
    )
    _write_json(folder / "chat_template.json", chat_template=ERNIE_TEMPLATE)
    _write_json(
        folder / "preprocessor_config.json",
        **CLIP,
        size={"height": 224, "width": 224},
        crop_size={"height": 224, "width": 224},
        do_center_crop=False,
        resample=3,
        min_pixels=4 * 28 * 28,
        max_pixels=24 * 28 * 28,
        processor_class="Ernie4_5_VLProcessor",
        image_processor_type="Ernie4_5_VLImageProcessor",
        auto_map={
            "AutoProcessor": "processing_ernie4_5_vl.Ernie4_5_VLProcessor",
            "AutoImageProcessor": "processing_ernie4_5_vl.Ernie4_5_VLImageProcessor",
        },
    )
    # The published folders leave these at their defaults. The names are those that the publisher's processor saves.
    _write_json(
        folder / "processor_config.json",
        video_min_pixels=2 * 28 * 28,
        video_max_pixels=6 * 28 * 28,
        video_min_frames=4,
        video_max_frames=8,
    )
    return {
        "image_token_id": ids["IMAGE_PLACEHOLDER"],
        "image_start_token_id": ids["IMAGE_START"],
        "image_end_token_id": ids["IMAGE_END"],
        # Not in the tokenizer, as published: this is the id that stock's converter would give `<|VIDEO_PLACEHOLDER|>`.
        "video_token_id": max(ids.values()) + 1,
        "video_start_token_id": ids["VIDEO_START"],
        "video_end_token_id": ids["VIDEO_END"],
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }


def _write_byte_level_tokenizer(folder, special, plain=(), **config):
    """Write `tokenizer.json` and its config, and return the function from a token to its id."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    tokenizer.train_from_iterator(
        CORPUS, trainers.BpeTrainer(vocab_size=380, initial_alphabet=alphabet, show_progress=False)
    )
    tokenizer.add_special_tokens([AddedToken(token, normalized=False) for token in special])
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in plain])
    tokenizer.save(str(folder / "tokenizer.json"))
    _write_json(folder / "tokenizer_config.json", add_prefix_space=False, model_max_length=8192, **config)
    return tokenizer.token_to_id


def _write_smolvlm(folder, name="Idefics3", **settings):
    tiles = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    named = {
        "unk_token": "<|endoftext|>",
        "bos_token": "<|im_start|>",
        "pad_token": "<|im_end|>",
        "eos_token": "<end_of_utterance>",
    }
    special = [*named.values(), "<global-img>", *tiles, "<fake_token_around_image>", "<image>"]
    id_of = _write_byte_level_tokenizer(folder, special, tokenizer_class="GPT2Tokenizer", **named)
    _write_json(folder / "chat_template.json", chat_template=SMOLVLM_TEMPLATE)
    _write_json(folder / "processor_config.json", image_seq_len=16, processor_class=f"{name}Processor")
    _write_json(
        folder / "preprocessor_config.json",
        **HALVES,
        size={"longest_edge": 128},
        max_image_size={"longest_edge": 64},
        resample=1,
        **settings,
        image_processor_type=f"{name}ImageProcessor",
        processor_class=f"{name}Processor",
    )
    return {"image_token_id": id_of("<image>")} | {
        f"{name}_id": id_of(named[name]) for name in ("bos_token", "eos_token", "pad_token")
    }


def _write_smolvlm2(folder):
    sampling = {"fps": 1, "max_frames": 6, "video_size": {"longest_edge": 64}}
    return _write_smolvlm(folder, "SmolVLM", video_sampling=sampling)


def _write_qwen_tokenizer(folder, **config):
    names = ["endoftext", "im_start", "im_end", "vision_start", "vision_end", "vision_pad", "image_pad", "video_pad"]
    id_of = _write_byte_level_tokenizer(
        folder,
        [f"<|{name}|>" for name in names],
        plain=["<tool_call>", "</tool_call>", "<think>", "</think>"],
        tokenizer_class="Qwen2Tokenizer",
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
        bos_token=None,
        unk_token=None,
        **config,
    )
    return {name: id_of(f"<|{name}|>") for name in names}


def _write_qwen3_vl(folder):
    ids = _write_qwen_tokenizer(folder, chat_template=QWEN_TEMPLATE)
    _write_json(folder / "chat_template.json", chat_template=QWEN_TEMPLATE)
    shared = HALVES | {"patch_size": 16, "temporal_patch_size": 2, "merge_size": 2}
    _write_json(
        folder / "preprocessor_config.json",
        **shared,
        size={"shortest_edge": 4 * 32 * 32, "longest_edge": 24 * 32 * 32},
        processor_class="Qwen3VLProcessor",
        image_processor_type="Qwen2VLImageProcessorFast",
    )
    _write_json(
        folder / "video_preprocessor_config.json",
        **shared,
        size={"shortest_edge": 4 * 32 * 32, "longest_edge": 48 * 32 * 32},
        processor_class="Qwen3VLProcessor",
        video_processor_type="Qwen3VLVideoProcessor",
    )
    return {
        "image_token_id": ids["image_pad"],
        "video_token_id": ids["video_pad"],
        "vision_start_token_id": ids["vision_start"],
        "vision_end_token_id": ids["vision_end"],
        "eos_token_id": ids["im_end"],
        "pad_token_id": ids["endoftext"],
    }


def _write_lightonocr(folder):
    tokens = {
        "image_token": "<|image_pad|>",
        "image_break_token": "<|vision_pad|>",
        "image_end_token": "<|vision_end|>",
    }
    ids = _write_qwen_tokenizer(folder, processor_class="LightOnOCRProcessor", **tokens)
    (folder / "chat_template.jinja").write_text(LIGHTON_TEMPLATE, encoding="utf-8")
    image_processor = CLIP | {
        "size": {"longest_edge": 140},
        "patch_size": 14,
        "resample": 3,
        "do_pad": None,
        "image_processor_type": "PixtralImageProcessorFast",
        "processor_class": "PixtralProcessor",
    }
    _write_json(
        folder / "processor_config.json",
        **tokens,
        image_processor=image_processor,
        patch_size=14,
        spatial_merge_size=2,
        processor_class="PixtralProcessor",
    )
    return {"image_token_id": ids["image_pad"], "eos_token_id": ids["im_end"], "pad_token_id": ids["endoftext"]}


def _write_gemma_tokenizer(folder, opening, closing, markers, **named):
    """With the chat template. Returns the id of each named token."""
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never")
    trained.train_from_iterator(CORPUS, trainers.BpeTrainer(vocab_size=180, show_progress=False))
    model = json.loads(trained.to_str())["model"]
    pieces = [
        "<pad>",
        "<eos>",
        "<bos>",
        "<unk>",
        "<mask>",
        *(f"<0x{byte:02X}>" for byte in range(256)),
        *model["vocab"],
    ]
    tokenizer = transformers.GemmaTokenizer(
        vocab={piece: index for index, piece in enumerate(pieces)},
        merges=list(map(tuple, model["merges"])),
        add_bos_token=True,
        extra_special_tokens=named,
    )
    tokenizer.add_special_tokens({"extra_special_tokens": [opening, closing, *markers.values()]})
    tokenizer.chat_template = f"{{%- set opening, closing, markers = {(opening, closing, markers)} -%}}{GEMMA_TURNS}"
    tokenizer.save_pretrained(folder)
    ids = {f"{name}_id": tokenizer.convert_tokens_to_ids(token) for name, token in named.items()}
    return ids | {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": tokenizer.convert_tokens_to_ids(closing)}


def _write_gemma3(folder):
    named = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    ids = _write_gemma_tokenizer(folder, "<start_of_turn>", "<end_of_turn>", {"image": named["boi_token"]}, **named)
    _write_json(folder / "processor_config.json", image_seq_length=25, processor_class="Gemma3Processor")
    _write_json(
        folder / "preprocessor_config.json",
        **HALVES,
        size={"height": 60, "width": 60},
        resample=2,
        do_pan_and_scan=None,
        image_processor_type="Gemma3ImageProcessor",
        processor_class="Gemma3Processor",
    )
    return ids


def _write_gemma4(folder):
    markers = {kind: f"<|{kind}|>" for kind in ("image", "video", "audio")}
    named = {f"{kind}_token": marker for kind, marker in markers.items()}
    named |= {"boi_token": "<|image>", "eoi_token": "<image|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"}
    ids = _write_gemma_tokenizer(folder, "<|turn>", "<turn|>", markers, **named)
    patches = {"patch_size": 4, "pooling_kernel_size": 2, "max_soft_tokens": 70}
    _write_json(
        folder / "processor_config.json",
        feature_extractor={"feature_extractor_type": "Gemma4AudioFeatureExtractor", "feature_size": 16},
        image_processor=patches | {"image_processor_type": "Gemma4ImageProcessor"},
        video_processor=patches | {"video_processor_type": "Gemma4VideoProcessor", "num_frames": 4},
        processor_class="Gemma4Processor",
    )
    return ids
