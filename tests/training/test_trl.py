import math
import sys

import pytest
import torch
import transformers
from datasets import Dataset
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer
from trl.trainer import sft_trainer

import keenvl
from keenvl.integrations.trl import WRAPPERS
from tests.support.tiny import turn
from tests.training.helpers import SETTINGS, assert_same_weights, attention_lora, losses, rows, trainer_for

MODULE = sft_trainer.__name__


def sft(tiny, folder, data, lora=False, collator=None, **settings):
    """As TRL's own quick start has it: a name for the model, and no processor."""
    config = SFTConfig(str(folder), **SETTINGS | {"router_aux_loss_coef": 0.0} | settings)
    peft_config = attention_lora() if lora else None
    return SFTTrainer(str(tiny.folder), config, collator, Dataset.from_list(data), peft_config=peft_config)


@pytest.mark.parametrize(("form", "lora"), [("messages", False), ("completion", True)])
def test_pictures_train_on_trls_own_collator(tiny, form, lora, tmp_path):
    trainer = sft(tiny, tmp_path, rows(form), lora, assistant_only_loss=form == "messages")
    assert type(trainer.model.get_base_model() if lora else trainer.model) is type(tiny.model)
    assert type(trainer.processing_class) is type(tiny.processor)

    batch = trainer.data_collator(rows(form))
    assert "total 0" not in tiny.processor.decode(batch["labels"][0][batch["labels"][0] != -100])
    if tiny.family == "ernie":  # the routes that TRL leaves out of date
        is_delimiter = torch.isin(batch["input_ids"], torch.tensor(list(tiny.processor._delimiter_types)))
        batch["moe_mm_token_type_ids"] = batch["mm_token_type_ids"] + is_delimiter
    first, second = losses(trainer)
    assert first == pytest.approx(tiny.stock(**batch).loss.item(), abs=1e-5)
    assert second < first


def test_stale_routes_of_the_right_width_are_not_followed(ernie, tmp_path):
    collator = sft(ernie, tmp_path, rows("completion")).data_collator
    collator.max_length = collator(rows("completion"))["moe_mm_token_type_ids"].shape[1]
    batch = collator(rows("completion"))
    stale = batch.pop("moe_mm_token_type_ids")
    assert stale.shape == batch["input_ids"].shape and not stale[batch["mm_token_type_ids"] > 0].all()
    assert torch.equal(ernie.model(**batch, moe_mm_token_type_ids=stale).logits, ernie.model(**batch).logits)


def test_with_our_collator_it_trains_as_trainer_does(ernie, tmp_path):
    in_parts = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4, "remove_unused_columns": False}
    in_parts["dataset_kwargs"] = {"skip_prepare_dataset": True}
    trainer = sft(ernie, tmp_path, rows(), collator=keenvl.Collator(ernie.processor), **in_parts)
    plain = trainer_for(ernie.load(), ernie.processor, tmp_path)
    assert losses(trainer) == pytest.approx(losses(plain), abs=1e-5)
    assert_same_weights(trainer.model, plain.model)


@pytest.mark.parametrize(("family", "form"), [("ernie", "completion"), ("lightonocr", "messages")])
def test_packing_changes_nothing(tiny_of, family, form, tmp_path):
    tiny, data = tiny_of(family), rows(form, pictures=None)
    packing = {"padding_free": True, "max_length": None} if form == "messages" else {"packing": True, "max_length": 100}
    padded, packed = sft(tiny, tmp_path, data), sft(tiny, tmp_path, data, **packing)
    batch = next(iter(packed.get_train_dataloader()))
    assert len(batch["input_ids"]) < len(data) and "attention_mask" not in batch
    assert losses(packed) == pytest.approx(losses(padded), abs=1e-5)
    assert_same_weights(packed.model, padded.model)


def test_resuming_with_trls_router_loss(ernie, tmp_path):
    settings = {"router_aux_loss_coef": 0.01, "optim": "adamw_torch", "learning_rate": 1e-3, "max_steps": 3}
    unbroken = sft(ernie, tmp_path, rows("completion"), save_strategy="steps", save_steps=1, **settings)
    resumed = sft(ernie, tmp_path, rows("completion"), **settings)
    expected = losses(unbroken)
    assert losses(resumed, resume_from_checkpoint=str(tmp_path / "checkpoint-1")) == pytest.approx(expected, abs=1e-6)
    assert unbroken.state.log_history[0]["aux_loss"] > 0


@pytest.mark.parametrize("first", ["keenvl", "trl"])
def test_trl_is_adapted_whichever_is_imported_first(first, monkeypatch):
    import trl.trainer

    monkeypatch.setattr(trl.trainer, "sft_trainer", sft_trainer)
    monkeypatch.delitem(sys.modules, MODULE)
    monkeypatch.setattr(sys, "meta_path", [finder for finder in sys.meta_path if "keenvl" not in repr(finder)])
    for step in [keenvl.register, lambda: __import__(MODULE)][:: 1 if first == "keenvl" else -1]:
        step()
    fresh = vars(sys.modules[MODULE])
    assert fresh["SFTTrainer"] is not SFTTrainer
    for name in WRAPPERS[MODULE]:
        assert name in fresh["SFTTrainer"].__init__.__code__.co_names
        assert hasattr(fresh[name], "__wrapped__") or fresh[name].__module__.startswith("keenvl")


def test_unregistering_gives_trl_its_own_classes_back(tiny_of, tmp_path):
    keenvl.unregister()
    try:
        trainer = sft(tiny_of("qwen3_vl"), tmp_path, rows())
    finally:
        keenvl.register()
    assert type(trainer.model) is transformers.Qwen3VLForConditionalGeneration
    assert type(trainer.processing_class) is transformers.Qwen3VLProcessor


def test_dpo_loads_its_model_and_its_reference_with_our_classes(tiny_of, tmp_path):
    tiny, pair = tiny_of("lightonocr"), rows("completion")[:2]
    data = [{"prompt": row["prompt"], "images": row["images"], "chosen": row["completion"]} for row in pair]
    data = Dataset.from_list([row | {"rejected": [turn("No.", role="assistant")]} for row in data])
    trainer = DPOTrainer(str(tiny.folder), args=DPOConfig(str(tmp_path), **SETTINGS), train_dataset=data)
    assert type(trainer.model) is type(trainer.ref_model) is type(tiny.model)
    first, second = losses(trainer)
    assert second < first == pytest.approx(math.log(2), abs=1e-5)
