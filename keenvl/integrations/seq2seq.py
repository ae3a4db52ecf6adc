"""`Seq2SeqTrainer(predict_with_generate=True)` hands `generate` the whole batch, and a decoder's holds the answers."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from keenvl.configuration.conventions import IGNORED
from keenvl.integrations.batching import PER_TOKEN, merge_inputs
from keenvl.integrations.ours import is_ours
from keenvl.integrations.wrapping import Wrappers


def _last_answers(inputs: Mapping[str, Any]) -> list[slice] | None:
    """The columns of each row's last answer, or None unless the labels mark answers within `input_ids`."""
    ids, labels, mask = (inputs.get(name) for name in ("input_ids", "labels", "attention_mask"))
    if ids is None or labels is None or mask is None or labels.shape != ids.shape:
        return None
    answers = []
    for row_ids, row_labels, attended in zip(ids, labels, mask.bool(), strict=True):
        is_learned = row_labels != IGNORED
        if not is_learned.any() or is_learned[attended][0]:
            return None
        stop = int(is_learned.nonzero().max()) + 1
        start = int((~is_learned[:stop]).nonzero().max()) + 1
        # The last label may be a stop token in place of the one that the template wrote.
        if not torch.equal(row_labels[start : stop - 1], row_ids[start : stop - 1]):
            return None
        answers.append(slice(start, stop))
    return answers


def _prompts(inputs: Mapping[str, Any], answers: list[slice], pad_token_id: int) -> dict[str, Any]:
    rows = []
    for row, answer in enumerate(answers):
        columns = inputs["attention_mask"][row, : answer.start].nonzero().flatten()
        rows.append({name: inputs[name][row, columns][None] for name in PER_TOKEN if name in inputs})
    return {name: value for name, value in inputs.items() if name != "labels"} | merge_inputs(rows, pad_token_id)


def _generating_from_prompts(step: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(step)
    def wrapped(trainer: Any, model: Any, inputs: Any, prediction_loss_only: bool, *args: Any, **options: Any) -> Any:
        generates = trainer.args.predict_with_generate and not prediction_loss_only
        if not (generates and is_ours(getattr(trainer.model, "config", None)) and (answers := _last_answers(inputs))):
            return step(trainer, model, inputs, prediction_loss_only, *args, **options)
        prompts = _prompts(inputs, answers, trainer.model.generation_config.pad_token_id or 0)
        _, generated, _ = step(trainer, model, prompts, False, *args, **options)
        loss, _, _ = step(trainer, model, inputs, True)
        gold = [labels[answer] for labels, answer in zip(inputs["labels"], answers, strict=True)]
        labels = pad_sequence(gold, batch_first=True, padding_value=IGNORED).to(generated.device)
        return loss, generated[:, prompts["input_ids"].shape[1] :], labels

    return wrapped


SEQ2SEQ_WRAPPERS: Wrappers = {
    "transformers.trainer_seq2seq": {"Seq2SeqTrainer.prediction_step": _generating_from_prompts}
}
