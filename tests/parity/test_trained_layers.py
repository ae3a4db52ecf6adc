"""Trained weights on the GPU's kernels. Their activations reach 15,000, which random weights' never do.

Four of SmolVLM's layers are cut out, with the hidden states that reach them in place of the embeddings, so token i
replays position i of a real answer. For a GPU machine that is offline, write them beforehand with
`python -m tests.parity.test_trained_layers FOLDER`, and name that folder in KEENVL_TRAINED_LAYERS.
"""

import os
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForImageTextToText, Idefics3Config, Idefics3ForConditionalGeneration

import keenvl

NAME, INVOICE = "HuggingFaceTB/SmolVLM-256M-Instruct", Path(__file__).parents[2] / "examples" / "invoice.png"
LAYERS, STEPS, WORDS = slice(10, 14), 64, 512


@torch.no_grad()
def cut_out(folder):
    whole = Idefics3ForConditionalGeneration.from_pretrained(NAME, dtype=torch.float32)
    chat = [
        {"role": "user", "content": [{"type": "image", "path": str(INVOICE)}, {"type": "text", "text": "Read it."}]}
    ]
    inputs = keenvl.AutoProcessor.from_pretrained(NAME, do_image_splitting=False).apply_chat_template(
        chat, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    ids = whole.generate(**inputs, max_new_tokens=STEPS, min_new_tokens=STEPS)
    states = whole(ids, pixel_values=inputs["pixel_values"], output_hidden_states=True).hidden_states[LAYERS.start][0]

    values, small = whole.config.to_dict(), {"vocab_size": WORDS, "pad_token_id": WORDS - 2}
    values["text_config"] |= small | {"num_hidden_layers": LAYERS.stop - LAYERS.start}
    values["vision_config"] |= {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1}
    values["vision_config"]["num_hidden_layers"] = 1
    part = Idefics3ForConditionalGeneration(Idefics3Config(**values | small | {"image_token_id": WORDS - 1}))
    kept, source = part.model.text_model, whole.model.text_model
    kept.layers, kept.norm = torch.nn.ModuleList(list(source.layers)[LAYERS]), source.norm
    kept.embed_tokens.weight[: len(states)] = states
    part.lm_head.weight.copy_(whole.lm_head.weight[1000 : 1000 + WORDS])
    part.config.replayed_tokens = len(states)
    part.bfloat16().save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return os.environ.get("KEENVL_TRAINED_LAYERS") or cut_out(tmp_path_factory.mktemp("trained"))


def logits_of(generate):
    """Of each step of an answer that is made to go on counting."""
    seen = []

    def count_on(ids, scores):
        seen.append(scores.clone())
        return torch.zeros_like(scores).index_fill(1, ids[0, -1:] + 1, 1)

    generate(max_new_tokens=STEPS, eos_token_id=None, logits_processor=[count_on])
    return torch.cat(seen[:STEPS])


@pytest.mark.gpu
@pytest.mark.real_weights
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@torch.no_grad()
def test_as_close_to_float32_as_transformers_is(folder, dtype):
    def load(kind, dtype):
        return kind.from_pretrained(folder, dtype=dtype, use_kernels=False).cuda()

    exact, stock = (load(Idefics3ForConditionalGeneration, it) for it in (torch.float32, dtype))
    ours, ids = (
        load(AutoModelForImageTextToText, dtype),
        torch.arange(exact.config.replayed_tokens, device="cuda")[None],
    )
    expected, prompt = exact(ids).logits[0, -STEPS - 1 : -1], ids[:, :-STEPS]

    def distance(logits):
        return float((logits.float() - expected).norm() / expected.norm())

    allowed = distance(logits_of(lambda **settings: stock.generate(prompt, **settings)))
    found = {
        "forward": distance(ours(ids).logits[0, -STEPS - 1 : -1]),
        "generate": distance(logits_of(lambda **settings: ours.generate(prompt, **settings))),
    }
    with keenvl.Engine(ours, max_batch_tokens=48) as engine:
        engine.submit([0, 1, 2], eos_token_id=None)  # for company, so that the prompt's chunks share their steps
        found["engine"] = distance(logits_of(lambda **settings: engine.submit(prompt[0].tolist(), **settings).result()))
    print(f"{dtype}: transformers {allowed:.5f}, {found}")
    assert max(found.values()) <= allowed
    assert ours.backends_used()["decoding"] == ["cuda_graph"]


if __name__ == "__main__":
    cut_out(sys.argv[1])
