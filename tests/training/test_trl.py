import importlib
import inspect
import math
import operator
import re
import sys
import types

import pytest
import torch
import transformers
from datasets import Dataset
from trl import DPOConfig, DPOTrainer, KTOConfig, KTOTrainer, SFTConfig, SFTTrainer
from trl.trainer import sft_trainer

import keenvl
from keenvl.integrations.trl import TRL_WRAPPERS
from keenvl.integrations.wrapping import wrap_on_import
from tests.processing.helpers import blank_pdf
from tests.support.tiny import turn
from tests.training.helpers import (
    BOX,
    SETTINGS,
    answer,
    assert_same_weights,
    attention_lora,
    losses,
    rows,
    tool_rows,
    trainer_for,
    with_box_token,
    with_tools,
)

MODULE = sft_trainer.__name__


def sft(tiny, folder, data, lora=False, collator=None, **settings):
    """As TRL's own quick start has it: a name for the model, and no processor."""
    config = SFTConfig(str(folder), **SETTINGS | {"router_aux_loss_coef": 0.0} | settings)
    peft_config = attention_lora() if lora else None
    return SFTTrainer(str(tiny.folder), config, collator, Dataset.from_list(data), peft_config=peft_config)


def is_wrapped(module, path):
    value = operator.attrgetter(path)(module)
    return value.__module__.startswith("keenvl") or value.__code__.co_filename.endswith("integrations/trl.py")


def first_batch(tiny, processor, folder, data, **settings):
    config = SFTConfig(str(folder), **SETTINGS | settings)
    trainer = SFTTrainer(tiny.load(), config, train_dataset=Dataset.from_list(data), processing_class=processor)
    return next(iter(trainer.get_train_dataloader()))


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


@pytest.mark.parametrize("road", ["ours", "messages", "completion", "text", "packed", "streamed"])
def test_a_fine_tuned_ernie_ends_its_answer(ernie, road, tmp_path):
    question, images = [{"role": "user", "content": "Total?"}], {"images": rows()[0]["images"]}
    row = {"messages": [*question, answer("<think>\n\n</think>\n\n42")]}
    if road == "completion":
        row = {"prompt": question, "completion": row["messages"][1:]}
    if road in ("ours", "messages", "completion"):
        row, question = row | images, [turn({"type": "image", "image": images["images"][0]}, "Total?")]
    settings = SETTINGS | {"optim": "adamw_torch", "learning_rate": 5e-3, "max_steps": 15, "logging_steps": 15}
    settings |= {"per_device_train_batch_size": 1, "packing": road == "packed"}
    data, collator = Dataset.from_list([row] * 15), None
    if road == "ours":
        collator = keenvl.Collator(ernie.processor)
        settings |= {"remove_unused_columns": False, "dataset_kwargs": {"skip_prepare_dataset": True}}
    data = data.to_iterable_dataset() if road == "streamed" else data
    trainer = SFTTrainer(str(ernie.folder), SFTConfig(str(tmp_path), max_length=64, **settings), collator, data)
    trainer.train()

    inputs = ernie.processor.apply_chat_template(
        question,
        add_generation_prompt=True,
        enable_thinking=False,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    )
    # The checkpoint's own stop token. TRL adds the template's to the model in memory, which an adapter does not save.
    stops = {"eos_token_id": ernie.model.generation_config.eos_token_id, "suppress_tokens": None}
    tokens = trainer.model.eval().generate(**inputs, **stops, max_new_tokens=8)
    assert ernie.processor.decode(tokens[0, inputs["input_ids"].shape[1] :]) == "42</s>"


@pytest.mark.parametrize("pictures", [True, False])
def test_trls_collators_learn_special_tokens_and_no_padded_nulls(tiny, pictures, tmp_path):
    images = {"images": rows()[0]["images"]} if pictures else {}
    processor, box = with_box_token(tiny)
    row = {"messages": [{"role": "user", "content": BOX}, answer(BOX)]}
    assert (first_batch(tiny, processor, tmp_path, [row | images])["labels"] == box).sum() == 1

    processor = with_tools(tiny)
    text = processor.decode(
        first_batch(tiny, processor, tmp_path, [row | images for row in tool_rows()])["input_ids"][1]
    )
    assert '{"at": {"y": 2}, "turn": 90}' in text and "null" not in text


def test_a_prompt_that_trl_truncates_is_not_refused_for_its_length(tiny):
    processor = keenvl.AutoProcessor.from_pretrained(tiny.folder, context_length=200)
    row = {
        "images": [blank_pdf(1, 30, 30)],
        "prompt": [{"role": "user", "content": "5" * 200}],
        "completion": [answer("5")],
    }
    collator = sft_trainer.DataCollatorForVisionLanguageModeling(processor, max_length=200)
    assert collator([row])["input_ids"].shape == (1, 200)
    collator.max_length = None
    with pytest.raises(ValueError, match="context holds 200"):
        collator([row])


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
    assert sys.modules[MODULE].SFTTrainer is not SFTTrainer
    assert all(is_wrapped(sys.modules[MODULE], path) for path in TRL_WRAPPERS[MODULE])


@pytest.mark.parametrize("name", TRL_WRAPPERS)
def test_trl_still_has_and_uses_every_name_that_is_wrapped(name):
    module = importlib.import_module(name)
    for path in TRL_WRAPPERS[name]:
        assert is_wrapped(module, path)
        used = path.removesuffix(".torch_call").rpartition(".")[2]
        assert re.search(rf"(= |self\.){used}\b", inspect.getsource(module))


def test_a_name_that_is_gone_is_reported_and_the_rest_are_wrapped(monkeypatch):
    module = types.ModuleType("trainers")
    module.count = 1
    monkeypatch.setitem(sys.modules, "trainers", module)
    monkeypatch.setattr("keenvl.integrations.wrapping._wanted", {})
    with pytest.warns(RuntimeWarning) as caught:
        wrap_on_import({"trainers": dict.fromkeys(["load", "Gone.call", "count"], str)})
    assert [str(warning.message).split()[3] for warning in caught] == ["trainers.load,", "trainers.Gone.call,"]
    assert module.count == "1"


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


@pytest.mark.parametrize("pictures", [True, False])
@pytest.mark.parametrize("kind", ["dpo", "kto"])
def test_preference_trainers_score_ernies_stop_token(ernie, kind, pictures, tmp_path):
    data = rows("completion", (1, 1, 1, 1) if pictures else None)
    if kind == "dpo":
        data = [{"chosen": row.pop("completion"), "rejected": [answer("No.")]} | row for row in data]
    else:
        data = [row | {"label": index < 2} for index, row in enumerate(data)]
    trainer, config = (DPOTrainer, DPOConfig) if kind == "dpo" else (KTOTrainer, KTOConfig)
    made = trainer(str(ernie.folder), args=config(str(tmp_path), **SETTINGS), train_dataset=Dataset.from_list(data))
    batch = next(iter(made.get_train_dataloader()))
    for prefix in ("",) if kind == "dpo" else ("", "KL_"):
        for ids, scored in zip(batch[f"{prefix}input_ids"], batch[f"{prefix}completion_mask"].bool(), strict=True):
            assert ernie.processor.decode(ids[scored]).endswith((".</s>", "!</s>"))


def test_a_template_variable_that_nothing_reads_does_not_stop_training(tiny, tmp_path):
    data = rows(pictures=None)
    with pytest.warns(UserWarning, match="reasoning_effort: not an option"):
        trainer = sft(tiny, tmp_path, [row | {"chat_template_kwargs": {"reasoning_effort": "low"}} for row in data])
    assert trainer.train_dataset["input_ids"][:] == sft(tiny, tmp_path, data).train_dataset["input_ids"][:]
