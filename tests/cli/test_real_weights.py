"""Published checkpoints, with their own picture sizes, by each way in that a user has."""

import av
import pytest
import torch
import transformers
from PIL import Image, ImageDraw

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


@pytest.mark.slow
@pytest.mark.real_weights
@pytest.mark.usefixtures("float32_cpu")
def test_smolvlm2_watches_a_video_as_transformers_does(keenvl_command, tmp_path):
    name, question = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct", "What color is the circle?"
    pictures = [Image.new("RGB", (320, 240), "white") for _ in range(20)]
    for index, picture in enumerate(pictures):
        ImageDraw.Draw(picture).circle((60 + 7 * index, 120), 50, fill="red")
    with av.open(path := tmp_path / "ball.mp4", "w") as container:
        stream = container.add_stream("libx264", rate=10, width=320, height=240)
        for frame in (*map(av.VideoFrame.from_image, pictures), None):
            container.mux(stream.encode(frame))

    processor = transformers.SmolVLMProcessor.from_pretrained(name)
    stock = transformers.SmolVLMForConditionalGeneration.from_pretrained(name, dtype=torch.float32)
    chat = [turn({"type": "video", "video": keenvl.load_video(path, fps=10).frames}, question)]
    described = {"video_metadata": [{"fps": 10, "total_num_frames": 20, "duration": 2.0}], "do_sample_frames": True}
    inputs = processor.apply_chat_template(chat, **TO_TENSORS, processor_kwargs=described)
    expected = stock.generate(**inputs, max_new_tokens=TOKENS, use_cache=True)
    answer = processor.decode(expected[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True).strip()
    assert "red" in answer.lower()

    chat = [turn({"type": "video", "path": str(path)}, question)]
    ours = keenvl.AutoProcessor.from_pretrained(name).apply_chat_template(chat, **TO_TENSORS)
    torch.testing.assert_close(dict(ours), dict(inputs), rtol=0, atol=0)
    model = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    assert isinstance(model, VisionLanguageModel)
    assert torch.equal(model.generate(**ours, max_new_tokens=TOKENS), expected)
    code, out, _ = keenvl_command("ask", path, question, "--model", name, "--max-new-tokens", TOKENS)
    assert (code, out.strip()) == (0, answer)
