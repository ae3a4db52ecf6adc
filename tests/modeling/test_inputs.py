"""Input that cannot give a right answer is refused with its cause."""

import json
import shutil
from contextlib import closing

import pytest
import torch

import keenvl
from keenvl.loading import context_length
from keenvl.modeling.vision.stack import BlockStack
from keenvl.server.service import Service
from tests.support.tiny import VIDEO_FAMILIES, per_token, picture, prompts, turn


@pytest.fixture
def inputs(tiny):
    return dict(tiny.inputs(*prompts(tiny.family)["pictures"]))


def test_placeholders_without_pictures(tiny, inputs):
    with pytest.raises(ValueError, match="image placeholders, but the 0 images"):
        tiny.model.generate(inputs["input_ids"])
    with pytest.warns(UserWarning, match="sees no picture"):  # as contrastive decoding and blind baselines ask
        logits = tiny.model(inputs["input_ids"]).logits
    torch.testing.assert_close(logits, tiny.stock(inputs["input_ids"]).logits, atol=1e-4, rtol=0)


def test_pictures_without_enough_placeholders(tiny, inputs):
    cut = int((inputs["input_ids"][0] == tiny.model.config.image_token_id).nonzero()[-1])
    inputs |= {name: x[:, :cut] for name, x in inputs.items() if name in per_token(inputs)}
    with pytest.raises(ValueError, match="do not truncate"):
        tiny.model(**inputs)


def test_a_prompt_longer_than_the_context(tiny):
    with pytest.raises(ValueError, match="2049 tokens, and this model's context holds 2048"):
        tiny.model.generate(torch.full((1, 2049), 5))
    model, ids = tiny.load(), torch.arange(40, 60)[None]
    model.config.text_config.max_position_embeddings = 16
    with pytest.warns(UserWarning, match="context of 16"):
        torch.testing.assert_close(model(ids).logits, tiny.stock(ids).logits, atol=1e-4, rtol=0)
    model.config.text_config.max_position_embeddings = 32
    assert torch.equal(model.generate(ids, max_new_tokens=2), tiny.stock.generate(ids, max_new_tokens=2))


@pytest.mark.parametrize("kind", ["linear", "yarn"])
def test_scaled_rope_lengthens_the_context(tiny_of, tmp_path, kind):
    tiny, ids = tiny_of("qwen3_vl"), torch.arange(40, 100)[None]
    folder = shutil.copytree(tiny.folder, tmp_path / "copy")
    values = json.loads((folder / "config.json").read_text())
    values["text_config"]["max_position_embeddings"] = 16
    values["text_config"]["rope_scaling"] |= {"rope_type": kind, "factor": 4.0}
    (folder / "config.json").write_text(json.dumps(values))
    model, stock = (type(it).from_pretrained(folder) for it in (tiny.model, tiny.stock))
    assert torch.equal(model.generate(ids, max_new_tokens=3), stock.generate(ids, max_new_tokens=3))
    assert model.model.decoder.spec.context == keenvl.AutoProcessor.from_pretrained(folder).context_length == 64
    with closing(Service(model, tiny.processor, "it")) as service:
        assert service.context == context_length(model.config) == 64


def test_a_collators_own_columns_are_passed_by(tiny, inputs):
    inputs |= {"labels": inputs["input_ids"], "ignore_index": tiny.model.config.image_token_id}
    extra = {"assistant_masks": inputs["attention_mask"], "sample_id": [7]}
    with pytest.warns(UserWarning, match="does not read assistant_masks, sample_id") as notices:
        loss = tiny.model(**inputs, **extra).loss
    assert len(notices) == 1
    torch.testing.assert_close(loss, tiny.stock(**inputs, **extra).loss, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"input_ids": torch.tensor([[5, 512]])}, ValueError, "512 is outside"),
        ({"input_ids": torch.ones(1, 0).long()}, ValueError, "at least one token"),
        ({"attention_mask": torch.ones(1, 3)}, ValueError, "attention_mask must cover"),
        ({"position_ids": torch.zeros(1, 2, 3).long()}, ValueError, "position_ids must be"),
        ({"mm_token_type_ids": torch.zeros(1, 3)}, ValueError, "mm_token_type_ids must have the shape"),
        ({"image_sizes": torch.ones(1, 2)}, ValueError, "does not take image_sizes"),
        ({"images": torch.ones(4, 588)}, TypeError, "does not take images"),
        ({"is_causal": False}, ValueError, "only with is_causal=True"),
        ({"pixel_values": torch.ones(4, 588)}, ValueError, "without image_grid_thw"),
        ({"image_grid_thw": torch.tensor([[1, 2, 2]])}, ValueError, "without its pixel values"),
    ],
)
def test_other_bad_arguments(ernie, change, error, message):
    with pytest.raises(error, match=message):
        ernie.model(**{"input_ids": torch.tensor([[5, 6]])} | change)


def test_generate_refuses_what_it_would_get_wrong(ernie):
    ids = torch.tensor([[5, 6]])
    with pytest.raises(ValueError, match="Pad on the left"):
        ernie.model.generate(ids, attention_mask=torch.tensor([[1, 0]]))


def test_lightonocr_names_the_fix_for_pixtrals_row_breaks(tiny_of):
    from transformers import PixtralProcessor

    tiny = tiny_of("lightonocr")
    inputs = PixtralProcessor.from_pretrained(tiny.folder)(
        text="<|image_pad|>", images=picture(90, 90)["image"], return_tensors="pt"
    )
    with pytest.raises(ValueError, match=r"keenvl\.AutoProcessor"):
        tiny.model(**inputs)


def test_ernie_takes_transformers_video_token(ernie):
    inputs = ernie.inputs(*prompts("ernie")["mixed"])
    theirs = {name: x for name, x in ernie.for_stock(inputs).items() if "type" not in name}
    model = ernie.load(video_token_id=ernie.stock.config.video_token_id)  # the default is the real vocabulary's
    assert torch.equal(model(**theirs).logits, ernie.model(**inputs).logits)


def test_the_tower_runs_in_chunks_under_its_budget(tiny):
    inputs = tiny.inputs(*prompts(tiny.family)["mixed" if tiny.family in VIDEO_FAMILIES else "padded"])
    model, patches = tiny.load(), []
    block = next(module for module in model.modules() if isinstance(module, BlockStack))[0]
    block.register_forward_pre_hook(lambda module, arguments: patches.append(arguments[0][..., 0].numel()))
    model.model.patch_budget = budget = {"gemma3": 100, "gemma4": 280}.get(tiny.family[:6], 70)  # their pictures' size
    torch.testing.assert_close(model(**inputs).logits, tiny.model(**inputs).logits, atol=2e-5, rtol=0)
    assert len(patches) > 1
    assert max(patches) <= budget


def test_streamer_and_stopping_criteria(tiny):
    class Streamer(list):
        put = list.append

        def end(self):
            self.append(None)

    inputs, streamer = tiny.inputs([turn(picture(60, 60))]), Streamer()
    length = inputs["input_ids"].shape[1]

    def after_three(ids, scores):
        return torch.tensor([ids.shape[1] == length + 3])

    out = tiny.model.generate(**inputs, max_new_tokens=9, streamer=streamer, stopping_criteria=[after_three])
    assert torch.equal(out, tiny.stock.generate(**inputs, max_new_tokens=3))
    assert [int(token) for token in streamer[1:-1]] == out[0, length:].tolist()
    assert streamer[-1] is None


def test_the_image_encoder_is_the_tower_alone(tiny):
    ours, stock = (sum(map(torch.numel, it.get_encoder("image").parameters())) for it in (tiny.model, tiny.stock))
    assert ours == stock
