"""Comparing an export in llama.cpp with the checkpoint in stock transformers and PEFT.

The reference loads the original files by itself, so that it shares no mistake with the exporter.
"""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

import sentencepiece
import tokenizers
import torch
import transformers

from .architectures.embedding_gemma import EMBEDDING_GEMMA, pooling_mode, read_dense_layers
from .checkpoint import Checkpoint
from .declaration import Architecture
from .llama_server import LlamaServer, find_server, serve
from .result import Verification
from .vocabulary import tokenizer_files

SAMPLE = (
    "Invoice 2041, issued on 3 March:\n\n  two café tables at $642.25 each. It's due in 30 days. 谢谢! The total is"
)
_PREFIXES = 4


def check_verifiable(architecture: Architecture, config: dict[str, Any]) -> None:
    """Fail before the export, not after it."""
    find_server()
    if "Assistant" in architecture.model_class:
        raise ValueError("An assistant runs only beside its main model, so it cannot be verified by itself.")
    if config.get("quantization_config"):
        raise ValueError("transformers cannot load this quantised checkpoint, so there is nothing to verify against.")


def compare_with_transformers(
    checkpoint: Checkpoint, architecture: Architecture, model: Path, mmproj: Path | None
) -> Verification:
    ids = _tokenize(checkpoint)
    embeds = architecture is EMBEDDING_GEMMA
    try:
        with ExitStack() as stack:
            server, mmproj_loads = _start(stack, model, mmproj, ("--embeddings",) if embeds else ())
            same_tokens = server.tokenize(SAMPLE) == ids
            # With the start and end tokens that the file asks for.
            prompt = server.tokenize(SAMPLE, add_special=True)
            lengths = [len(prompt) * (step + 1) // _PREFIXES for step in range(_PREFIXES)]
            actual = (
                server.embed(prompt) if embeds else torch.stack([server.log_probabilities(prompt[:n]) for n in lengths])
            )
    except OSError as error:
        raise OSError(f"The export is complete, but it could not be verified. {error}") from error

    with torch.no_grad():
        output = _load_reference(checkpoint, architecture, actual.shape[-1])(input_ids=torch.tensor([prompt]))
    if embeds:
        expected = _sentence_embedding(checkpoint, output.last_hidden_state[0])
        return Verification((actual - expected).abs().max().item(), None, same_tokens, mmproj_loads)
    expected = output.logits[0, [length - 1 for length in lengths], : actual.shape[-1]].log_softmax(-1)
    # llama.cpp takes the logarithm of a float32 probability, which is zero far down the tail.
    floor = torch.finfo(torch.float32).tiny
    actual, expected = (values.double().exp().clamp(min=floor).log() for values in (actual, expected))
    divergence = (expected.exp() * (expected - actual.log_softmax(-1))).sum(-1).mean().clamp(min=0).item()
    return Verification((actual - expected).abs().max().item(), divergence, same_tokens, mmproj_loads)


def _start(
    stack: ExitStack, model: Path, mmproj: Path | None, flags: tuple[str, ...]
) -> tuple[LlamaServer, bool | None]:
    if mmproj is None:
        return stack.enter_context(serve(model, *flags)), None
    try:
        return stack.enter_context(serve(model, *flags, "--mmproj", mmproj)), True
    except ChildProcessError:
        return stack.enter_context(serve(model, *flags)), False


def _tokenize(checkpoint: Checkpoint) -> list[int]:
    files = tokenizer_files(checkpoint)
    if files.has("tokenizer.json"):
        return tokenizers.Tokenizer.from_str(files.text("tokenizer.json")).encode(SAMPLE, add_special_tokens=False).ids
    return sentencepiece.SentencePieceProcessor(str(files.folder / "tokenizer.model")).encode(SAMPLE)


def _load_reference(checkpoint: Checkpoint, architecture: Architecture, vocabulary_size: int) -> torch.nn.Module:
    if architecture.own_class and checkpoint.adapter_needs_own_class:
        model = architecture.own_class.from_pretrained(checkpoint.source.folder, dtype=torch.float32)
    else:
        model = getattr(transformers, architecture.model_class).from_pretrained(
            checkpoint.source.folder,
            config=checkpoint.config,
            generation_config=transformers.GenerationConfig(),
            dtype=torch.float32,
            attn_implementation="eager",
        )
    if checkpoint.adapter is None:
        return model
    import peft  # Slow to load, and needed only here.

    if checkpoint.own_adapter:  # from_pretrained has applied it.
        return model
    if vocabulary_size > model.get_input_embeddings().num_embeddings:
        model.resize_token_embeddings(vocabulary_size, mean_resizing=False)
    config = peft.LoraConfig.from_peft_type(**checkpoint.adapter.json("adapter_config.json"))
    return peft.PeftModel.from_pretrained(model, checkpoint.adapter.folder, config=config, torch_device="cpu")


def _sentence_embedding(checkpoint: Checkpoint, states: torch.Tensor) -> torch.Tensor:
    pooled = {"mean": states.mean(0), "cls": states[0], "lasttoken": states[-1]}[pooling_mode(checkpoint.source)]
    for dense in read_dense_layers(checkpoint.source):
        pooled = dense.whole() @ pooled
    return pooled / pooled.norm()
