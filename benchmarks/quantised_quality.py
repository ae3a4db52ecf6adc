"""How far each quantised format takes SmolVLM-256M from float32, and whether it still reads the invoice.

    python -m benchmarks.quantised_quality [PICTURE ...]

The figure is the mean KL divergence of the next token, in nats. Text is the first 1,024 tokens of this project's
licence. For the invoice and any other pictures, it is taken over float32's own transcription, of up to 96 tokens.
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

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


def log_probabilities(model: Any, cases: list[tuple[Tensor, int]]) -> Tensor:
    """A case is the decoder's input, which the unquantised tower has made, and how many of its last tokens count."""
    return torch.cat([model(inputs_embeds=x, logits_to_keep=count).logits[0] for x, count in cases]).log_softmax(-1)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pictures", nargs="*", type=Path)
    model, processor = load(), keenvl.AutoProcessor.from_pretrained(NAME, size={"longest_edge": 1024})
    ids = processor.tokenizer(" ".join((ROOT / "LICENSE").read_text().split()), return_tensors="pt").input_ids[:, :1024]
    cases = {"text": [(model.get_input_embeddings()(ids), ids.shape[1])], "pictures": []}
    for picture in (INVOICE, *parser.parse_args().pictures):
        inputs = ask(processor, picture, "Transcribe this page.")
        ids = model.generate(**inputs, max_new_tokens=96, do_sample=False)[:, :-1]
        x = model(ids, pixel_values=inputs["pixel_values"], output_hidden_states=True, logits_to_keep=1).hidden_states[0]
        cases["pictures"].append((x, ids.shape[1] + 1 - inputs["input_ids"].shape[1]))
    exact = {kind: log_probabilities(model, those) for kind, those in cases.items()}
    print(json.dumps({f"{kind}_tokens": len(rows) for kind, rows in exact.items()}), flush=True)

    for name in (*FORMATS, *QUANTIZATIONS):
        model = load_quantised(FORMATS[name]) if name in FORMATS else load(quantization_config=QUANTIZATIONS[name])
        line: dict[str, Any] = {"format": name}
        for kind, those in cases.items():
            divergence = exact[kind].exp() * (exact[kind] - log_probabilities(model, those))
            line[f"kl_{kind}"] = round(float(divergence.sum(-1).mean()), 4)
        print(json.dumps(line | {"total_due": total_due(model, processor)}), flush=True)


if __name__ == "__main__":
    main()
