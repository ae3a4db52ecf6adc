"""Small tokenizers, trained on the spot, in each form that the supported families publish."""

import io
import json
from functools import cache

import sentencepiece
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import GemmaTokenizer, PreTrainedTokenizerFast, Qwen2Tokenizer

BASE_SIZE = 384
CHAT_TEMPLATE = "{% for message in messages %}[{{ message['role'] }}] {{ message['content'] }}\n{% endfor %}"
CORPUS = [
    "The total due on this invoice is $1,284.50, and it's payable within thirty days.",
    "the quick brown fox jumps over the lazy dog, then the other fox does the same thing",
    "def total(lines): return sum(line.amount for line in lines) # 2024, 2025, 2026",
    "Les élèves préfèrent le café. 你好世界，你好。 Größe und Maße",  # noqa: RUF001
] * 8

GEMMA_PIECES = ["<start_of_turn>", "<end_of_turn>", "<start_of_image>", "<table>", "\n", "\n\n"]
GEMMA_ADDED = [
    *("<end_of_image>", "<image_soft_token>", "<|image>", "<image|>", "<|image|>"),
    *("<|audio>", "<audio|>", "<|audio|>", "<|channel>", "<turn|>"),
]
QWEN_ADDED = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>"]
SMOL_ADDED = [
    *("<|im_start|>", "<end_of_utterance>", "<fake_token_around_image>", "<image>", "<global-img>"),
    "<row_1_col_1>",
]


@cache
def sentencepiece_model(model_type="bpe"):
    written = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=written,
        model_type=model_type,
        vocab_size=BASE_SIZE,
        hard_vocab_limit=False,
        byte_fallback=True,
        add_dummy_prefix=False,
        remove_extra_whitespaces=False,
        normalization_rule_name="identity",
        user_defined_symbols=GEMMA_PIECES,
        **{"pad_id": 0, "eos_id": 1, "bos_id": 2, "unk_id": 3},
        **{"pad_piece": "<pad>", "eos_piece": "<eos>", "bos_piece": "<bos>"},
        num_threads=1,
        minloglevel=2,
    )
    return written.getvalue()


@cache
def gemma_tokenizer():
    """The SentencePiece model as a tokenizer.json, where a piece's merges rank as the piece does."""
    processor = sentencepiece.SentencePieceProcessor(model_proto=sentencepiece_model())
    vocab = {processor.id_to_piece(index): index for index in range(BASE_SIZE)}
    splits = ((piece[:cut], piece[cut:]) for piece in vocab for cut in range(1, len(piece)))
    merges = [(left, right) for left, right in splits if left in vocab and right in vocab]
    tokenizer = GemmaTokenizer(vocab=vocab, merges=merges, mask_token=None, chat_template=CHAT_TEMPLATE)
    tokenizer.add_tokens(GEMMA_PIECES[:3] + GEMMA_ADDED, special_tokens=True)
    tokenizer.add_tokens([AddedToken(piece, normalized=False) for piece in GEMMA_PIECES[3:]])
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<bos> $A", special_tokens=[("<bos>", 2)]
    )
    return tokenizer


def save_sentencepiece(folder, *, add_bos):
    """Gemma's vocabulary as the older releases and ERNIE ship it, with no tokenizer.json."""
    (folder / "tokenizer.model").write_bytes(sentencepiece_model())
    added = {token: BASE_SIZE + index for index, token in enumerate(GEMMA_ADDED)}
    (folder / "added_tokens.json").write_text(json.dumps(added))
    settings = {"bos_token": "<bos>", "eos_token": "<eos>", "add_bos_token": add_bos, "chat_template": CHAT_TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def _train_byte_level(pre_tokenizer):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizer, decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=BASE_SIZE, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([*CORPUS, *["a\n\n"] * 64], trainer)
    return tokenizer


@cache
def qwen_tokenizer(kind=Qwen2Tokenizer):
    model = json.loads(_train_byte_level(kind().backend_tokenizer.pre_tokenizer).to_str())["model"]
    tokenizer = kind(
        vocab=model["vocab"], merges=[tuple(pair) for pair in model["merges"]], chat_template=CHAT_TEMPLATE
    )
    tokenizer.add_tokens(QWEN_ADDED, special_tokens=True)
    tokenizer.add_tokens(["<think>"])
    tokenizer.eos_token = "<|im_end|>"
    return tokenizer


@cache
def smol_tokenizer():
    steps = [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    backend = _train_byte_level(pre_tokenizers.Sequence(steps))
    backend.add_special_tokens(SMOL_ADDED)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<|im_start|>", eos_token="<end_of_utterance>", chat_template=CHAT_TEMPLATE
    )
