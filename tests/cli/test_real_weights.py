"""Published checkpoints, with their own picture sizes, by each way in that a user has."""

import pytest
import torch
import transformers

import keenvl
from keenvl.modeling.model import VisionLanguageModel
from tests.parity.test_real_weights import INVOICE, SMOLVLM, TO_TENSORS
from tests.support.tiny import turn

TOKENS = 32


@pytest.mark.slow
@pytest.mark.real_weights
@pytest.mark.usefixtures("float32_cpu")
@pytest.mark.parametrize(
    ("name", "question", "part_of_answer"),
    [
        (SMOLVLM, "What is the total due?", "1,284.50"),
        ("ibm-granite/granite-docling-258M", "Convert this page to docling.", "<doctag>"),
    ],
)
def test_ids_and_greedy_tokens_are_transformers(keenvl_command, monkeypatch, name, question, part_of_answer):
    chat = [turn({"type": "image", "image": str(INVOICE)}, question)]
    processor = transformers.Idefics3Processor.from_pretrained(name)
    stock = transformers.Idefics3ForConditionalGeneration.from_pretrained(name, dtype=torch.float32)
    inputs = processor.apply_chat_template(chat, **TO_TENSORS)
    # granite-docling's generation config turns the cache off, which only makes each token cost a whole pass.
    expected = stock.generate(**inputs, max_new_tokens=TOKENS, use_cache=True).tolist()
    answer = processor.decode(expected[0][inputs["input_ids"].shape[1] :]).removesuffix("<end_of_utterance>").strip()
    assert part_of_answer in answer

    sequences, generate = [], VisionLanguageModel.generate

    def recording(*args, **kwargs):
        sequences.append((result := generate(*args, **kwargs)).tolist())
        return result

    monkeypatch.setattr(VisionLanguageModel, "generate", recording)
    model = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    ours = keenvl.AutoProcessor.from_pretrained(name).apply_chat_template(chat, **TO_TENSORS)
    assert torch.equal(ours["input_ids"], inputs["input_ids"])
    by_auto = transformers.AutoProcessor.from_pretrained(name).apply_chat_template(chat, **TO_TENSORS)
    model.generate(**by_auto, max_new_tokens=TOKENS)
    transformers.pipeline("image-text-to-text", name, dtype=torch.float32, device="cpu")(chat, max_new_tokens=TOKENS)

    code, out, _ = keenvl_command("ask", INVOICE, question, "--model", name, "--max-new-tokens", TOKENS)
    assert (code, out.strip()) == (0, answer)
    assert sequences == [expected] * 3
