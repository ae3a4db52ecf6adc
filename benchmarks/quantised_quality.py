"""How far each quantised format takes SmolVLM-256M from float32, and whether it still reads the invoice.

    python -m benchmarks.quantised_quality [PICTURE ...]

The figure is the mean KL divergence of the next token, in nats. Text is the first 1,024 tokens of this project's
licence. For the invoice and any other pictures, it is taken over float32's own transcription, of up to 96 tokens.
"""

import argparse
import json
import tempfile
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AutoModelForImageTextToText
from transformers.utils import cached_file

import keenvl
from benchmarks import quantisers
from benchmarks.quantisers import Quantiser, compressed, is_decoder_matrix, quantise_checkpoint, write
from keenvl.loading import QUANTIZATIONS

NAME, ROOT = "HuggingFaceTB/SmolVLM-256M-Instruct", Path(__file__).parents[1]
INVOICE, TOTAL = ROOT / "examples" / "invoice.png", "1,284.50"
GROUP = 64  # the model is 576 wide
FORMATS = {
    "fp8 in blocks": quantisers.block_fp8(128),
    "compressed-tensors fp8": compressed("float-quantized", 8, "channel"),
    "compressed-tensors int8": compressed("pack-quantized", 8, "group", group_size=GROUP),
    "compressed-tensors int4": compressed("pack-quantized", 4, "group", group_size=GROUP),
    "compressed-tensors nvfp4": quantisers.nvfp4(),
    "modelopt nvfp4": quantisers.modelopt(),
    "awq": quantisers.awq(GROUP),
    "gptq with act-order": quantisers.gptq(4, GROUP, symmetric=False, act_order=True),
    "bitsandbytes nf4": quantisers.bitsandbytes("nf4", double=True),
}


def load(source: Any = NAME, **options: Any) -> Any:
    return AutoModelForImageTextToText.from_pretrained(source, dtype=torch.float32, device_map="cpu", **options)


def load_quantised(quantiser: Quantiser) -> Any:
    source = Path(cached_file(NAME, "model.safetensors")).parent
    stored, _ = quantise_checkpoint(source, lambda name: quantiser if is_decoder_matrix(name) else None)
    with tempfile.TemporaryDirectory() as folder:
        return load(write(source, Path(folder) / "model", stored, quantiser.settings))


def ask(processor: Any, picture: Path, question: str) -> Any:
    chat = [{"role": "user", "content": [{"type": "image", "image": str(picture)}, {"type": "text", "text": question}]}]
    return processor.apply_chat_template(
        chat, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )


def total_due(model: Any, processor: Any) -> str:
    inputs = ask(processor, INVOICE, "What is the total due?")
    out = model.generate(**inputs, max_new_tokens=16, do_sample=False)
    return processor.decode(out[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True).strip()


class Case(NamedTuple):
    prompt: Tensor  # the decoder's input, which the unquantised tower has made
    answer: Tensor  # [1, T]: the tokens whose distributions are compared


def log_probabilities(model: Any, case: Case) -> Tensor:
    count = case.answer.shape[1]
    if model.kv_cache_dtype == "auto":
        x = torch.cat([case.prompt, model.get_input_embeddings()(case.answer[:, :-1])], dim=1)
        return model(inputs_embeds=x, logits_to_keep=count).logits[0].log_softmax(-1)
    tokens = iter(case.answer[0].tolist())  # only `generate` keeps the cache in 8 bits
    forced = {"prefix_allowed_tokens_fn": lambda *unused: [next(tokens)], "max_new_tokens": count, "eos_token_id": None}
    out = model.generate(inputs_embeds=case.prompt, **forced, output_logits=True, return_dict_in_generate=True)
    return torch.cat(out.logits).log_softmax(-1)


LOADERS = {
    **{name: partial(load_quantised, quantiser) for name, quantiser in FORMATS.items()},
    **{name: partial(load, quantization_config=settings) for name, settings in QUANTIZATIONS.items()},
    "int8 cache": partial(load, kv_cache_dtype="int8"),
}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pictures", nargs="*", type=Path)
    parser.add_argument("--formats", nargs="+", choices=LOADERS, default=list(LOADERS))
    arguments = parser.parse_args()
    model, processor = load(), keenvl.AutoProcessor.from_pretrained(NAME, size={"longest_edge": 1024})
    ids = processor.tokenizer(" ".join((ROOT / "LICENSE").read_text().split()), return_tensors="pt").input_ids
    cases = {"text": [Case(model.get_input_embeddings()(ids[:, :1]), ids[:, 1:1025])], "pictures": []}
    for picture in (INVOICE, *arguments.pictures):
        inputs = ask(processor, picture, "Transcribe this page.")
        outputs = {"output_hidden_states": True, "return_dict_in_generate": True}
        out = model.generate(**inputs, max_new_tokens=96, do_sample=False, **outputs)
        cases["pictures"].append(Case(out.hidden_states[0][0], out.sequences[:, inputs["input_ids"].shape[1] :]))

    def distributions(model: Any) -> dict[str, Tensor]:
        return {kind: torch.cat([log_probabilities(model, case) for case in those]) for kind, those in cases.items()}

    exact = distributions(model)
    print(json.dumps({f"{kind}_tokens": len(rows) for kind, rows in exact.items()}), flush=True)
    for name in arguments.formats:
        line: dict[str, Any] = {"format": name}
        for kind, own in distributions(model := LOADERS[name]()).items():
            line[f"kl_{kind}"] = round(float((exact[kind].exp() * (exact[kind] - own)).sum(-1).mean()), 4)
        print(json.dumps(line | {"total_due": total_due(model, processor)}), flush=True)


if __name__ == "__main__":
    main()
