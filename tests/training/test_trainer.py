import pytest
import torch
from transformers import Seq2SeqTrainer, Seq2SeqTrainingArguments, Trainer, TrainingArguments

import keenvl
from tests.processing.helpers import process
from tests.support.tiny import FAMILIES, picture, turn
from tests.training.helpers import (
    ANSWERS,
    SETTINGS,
    adapted,
    answer,
    assert_same_weights,
    attention_lora,
    losses,
    rows,
    trainer_for,
)


def load(tiny, with_lora, **options):
    return adapted(tiny.load(), attention_lora(**options)) if with_lora else tiny.load()


@pytest.mark.parametrize("with_lora", [False, True], ids=["full", "lora"])
def test_accumulating_uneven_answers_equals_one_batch(tiny, with_lora, tmp_path):
    whole = trainer_for(load(tiny, with_lora), tiny.processor, tmp_path)
    in_parts = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4, "activation_checkpointing": True}
    parts = trainer_for(load(tiny, with_lora), tiny.processor, tmp_path, rows("completion"), **in_parts)
    expected = losses(whole)
    assert losses(parts) == pytest.approx(expected, abs=1e-5)
    assert_same_weights(parts.model, whole.model)
    assert expected[0] == pytest.approx(tiny.stock(**whole.data_collator(rows())).loss.item(), abs=1e-5)
    assert expected[1] < expected[0]


@pytest.mark.parametrize(("family", "with_lora"), [*((family, False) for family in FAMILIES), ("ernie", True)])
def test_resuming_continues_the_loss_curve(tiny_of, family, with_lora, tmp_path):
    tiny = tiny_of(family)
    settings = {"optim": "adamw_torch", "learning_rate": 1e-3, "lr_scheduler_type": "linear", "max_steps": 4}
    settings |= {"per_device_train_batch_size": 1, "train_sampling_strategy": "random"}
    unbroken, resumed = (
        trainer_for(load(tiny, with_lora, lora_dropout=0.2), tiny.processor, tmp_path, **settings | saving)
        for saving in ({"save_strategy": "steps", "save_steps": 2}, {})
    )
    expected = losses(unbroken)
    assert losses(resumed, resume_from_checkpoint=str(tmp_path / "checkpoint-2")) == pytest.approx(expected, abs=1e-6)
    assert_same_weights(resumed.model, unbroken.model)


def test_evaluation_gets_the_loss_and_the_logits(ernie, tmp_path):
    trainer = trainer_for(ernie.load(), ernie.processor, tmp_path, per_device_eval_batch_size=4)
    batch, result = trainer.data_collator(rows()), trainer.predict(rows())
    expected, real = ernie.stock(**batch), batch["attention_mask"].bool()
    assert result.metrics["test_loss"] == pytest.approx(expected.loss.item(), abs=1e-5)
    torch.testing.assert_close(torch.from_numpy(result.predictions)[real], expected.logits[real], atol=1e-4, rtol=0)


def test_predicting_with_generate_is_not_shown_the_answers(tiny, tmp_path):
    prompts = [[turn(picture(60, 90), "Total?")], [turn("Hi"), answer("Hello"), turn(picture(120, 60), "And now?")]]
    data = [{"messages": [*prompt, answer(text)]} for prompt, text in zip(prompts, ANSWERS, strict=False)]
    settings = Seq2SeqTrainingArguments(
        str(tmp_path), remove_unused_columns=False, predict_with_generate=True, **SETTINGS
    )
    collator = keenvl.Collator(tiny.processor)
    trainer = Seq2SeqTrainer(tiny.load(), settings, data_collator=collator, processing_class=tiny.processor)
    result = trainer.predict(data, max_new_tokens=4)

    assert result.metrics["test_loss"] == pytest.approx(tiny.stock(**collator(data)).loss.item(), abs=1e-5)
    options = {"enable_thinking": False} if tiny.processor.has_thinking_switch else {}
    for prompt, text, predicted, gold in zip(prompts, ANSWERS, result.predictions, result.label_ids, strict=False):
        inputs = process(tiny.processor, prompt, **options)
        assert predicted.tolist() == tiny.stock.generate(**inputs, max_new_tokens=4)[0, -4:].tolist()
        assert tiny.processor.decode(gold[gold != -100], skip_special_tokens=True).strip() == text


@pytest.mark.parametrize("form", ["messages", "completion"])
def test_columns_that_trainer_removed_are_explained(ernie, form, tmp_path):
    settings, collator = TrainingArguments(str(tmp_path), **SETTINGS), keenvl.Collator(ernie.processor)
    with pytest.raises(ValueError, match="remove_unused_columns=False"):
        Trainer(ernie.load(), settings, data_collator=collator, train_dataset=rows(form)).train()
