"""Published weights against transformers. SmolVLM always runs; for any other checkpoint that you have:

KEENVL_CHECKPOINT=baidu/ERNIE-4.5-VL-28B-A3B-PT pytest tests/parity/test_real_weights.py -k any_checkpoint
"""

import gc
import os
from pathlib import Path

import pytest
import torch
import transformers
from transformers import AutoModelForImageTextToText

import keenvl
from tests.support.tiny import per_token, turn

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
INVOICE = Path(__file__).parents[2] / "examples" / "invoice.png"
CHAT = [turn({"type": "image", "image": str(INVOICE)}, "What is the total due?")]
TO_TENSORS = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}


def compare(name, dtype, device_map, **processor_options):
    """Our greedy answer, and how far below its own best token transformers puts each of ours."""
    processor = keenvl.AutoProcessor.from_pretrained(name, **processor_options)
    model = AutoModelForImageTextToText.from_pretrained(name, dtype=dtype, device_map=device_map)
    inputs = processor.apply_chat_template(CHAT, **TO_TENSORS).to(model.device)
    answer = model.generate(**inputs, max_new_tokens=24, do_sample=False)[:, inputs["input_ids"].shape[1] :]

    # transformers cannot read ERNIE's or LightOnOCR's config, so it gets the same values in its own form.
    stock_class, values = (
        getattr(transformers, type(model).__name__),
        transformers.PreTrainedConfig.to_dict(model.config),
    )
    config = stock_class.config_class(**{key: values[key] for key in values.keys() - {"model_type", "_as_read"}})
    del model
    gc.collect()
    stock = stock_class.from_pretrained(name, config=config, dtype=dtype, device_map=device_map, use_kernels=False)
    for key in per_token(inputs):
        added = answer if key == "input_ids" else torch.full_like(answer, key == "attention_mask")
        inputs[key] = torch.cat([inputs[key], added], dim=1)
    with torch.no_grad():
        logits = stock(**inputs, logits_to_keep=answer.shape[1] + 1).logits[0, :-1].float()
    logits[:, stock.generation_config.suppress_tokens or []] = -torch.inf
    return processor.decode(answer[0]), logits.amax(-1) - logits.gather(-1, answer.T)[:, 0]


@pytest.mark.real_weights
def test_smolvlm_reads_the_invoice_with_transformers_greedy_tokens():
    text, shortfall = compare(SMOLVLM, torch.float32, "cpu", size={"longest_edge": 1024})
    assert "1,284.50" in text
    assert not shortfall.any()


def test_the_comparison_takes_every_family(tiny):
    _, shortfall = compare(tiny.folder, torch.float32, "cpu")
    assert not shortfall.any()


@pytest.mark.skipif("KEENVL_CHECKPOINT" not in os.environ, reason="set KEENVL_CHECKPOINT to a name or folder")
def test_any_checkpoint():
    """In bf16 two close tokens may swap places, so each of ours must be within rounding of transformers' best."""
    on_gpu = torch.cuda.is_available()
    text, shortfall = compare(os.environ["KEENVL_CHECKPOINT"], torch.bfloat16 if on_gpu else torch.float32, "auto")
    assert shortfall.max() <= (0.5 if on_gpu else 1e-3), text
