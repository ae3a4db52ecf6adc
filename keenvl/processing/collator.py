"""From the rows of a training set to a batch with labels on the answers."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F

from keenvl.configuration.conventions import IGNORED
from keenvl.processing.base import Processor
from keenvl.processing.bundled import as_installed
from keenvl.processing.examples import name_row, read_example
from keenvl.processing.media.limits import MediaError, require_positive
from keenvl.processing.options import TEXT_OPTIONS, Options, given
from keenvl.processing.rows import ProcessedMedia
from keenvl.processing.template import RENDERER_ARGUMENTS


def swap_labels(labels: torch.Tensor, swaps: Mapping[int, int]) -> torch.Tensor:
    for written, learned in swaps.items():
        labels = labels.masked_fill(labels == written, learned)
    return labels


@dataclass(frozen=True)
class _Encoded:
    tokens: dict[str, torch.Tensor]
    media: list[ProcessedMedia]


class Collator:
    """A `data_collator` for Trainer and SFTTrainer, and a `collate_fn` for a DataLoader.

    A row has `messages`, of which every answer is learned, or a `prompt` and a `completion`, of which the completion
    is. Pictures and videos go in the messages, or in the columns `image(s)` and `video(s)`.

    Args:
        processor: From `keenvl.AutoProcessor`.
        max_length: A longer row ends at its last answer token within this many, so no picture is ever cut.
            Without it, a row that exceeds the model's context is an error.
        pad_to_multiple_of: Rows are padded on the right, to the longest or the next multiple of this.
        sanitize_control_tokens: False makes tokens of all the control tokens typed into messages.
        **options: Picture and video options and template variables, as `apply_chat_template` takes them.
    """

    def __init__(
        self,
        processor: Processor,
        *,
        max_length: int | None = None,
        pad_to_multiple_of: int | None = None,
        sanitize_control_tokens: bool = True,
        **options: Any,
    ) -> None:
        if (installed := as_installed(processor)) is None:
            raise TypeError(f"Collator needs a processor from keenvl.AutoProcessor, not {type(processor).__name__}.")
        require_positive(max_length=max_length, pad_to_multiple_of=pad_to_multiple_of)
        self.processor, self.options = installed, given(options)
        self.max_length, self.pad_to_multiple_of = max_length, pad_to_multiple_of
        self.sanitize_control_tokens = sanitize_control_tokens
        self._route(self.options)

    def __call__(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, torch.Tensor]:
        if isinstance(rows, Mapping) or not len(rows):
            raise ValueError("A collator takes a list of one or more rows.")
        encoded = []
        for index, row in enumerate(rows):
            try:
                encoded.append(self._encode(row))
            except (ValueError, TypeError) as error:
                kind = MediaError if isinstance(error, MediaError) else ValueError
                raise kind(f"{name_row(row, index)}: {error}") from error
        batch = self._pad([row.tokens for row in encoded])
        if any(row.media for row in encoded):
            batch |= self.processor._collate([row.media for row in encoded])
        return batch

    def _route(self, options: dict[str, Any]) -> tuple[dict[str, Any], Options]:
        """The template's variables, and the processor's options."""
        if fixed := sorted(options.keys() & {*TEXT_OPTIONS, *RENDERER_ARGUMENTS, "text_kwargs"}):
            raise TypeError(f"{', '.join(fixed)}: Collator decides this itself.")
        variables, others = self.processor._template().split_arguments(dict(options))
        return variables, self.processor._route(
            others | {"return_tensors": None, "padding": False, "truncation": False}
        )

    def _encode(self, row: Mapping[str, Any]) -> _Encoded:
        processor, example = self.processor, read_example(row)
        variables, options = self._route(self.options | example.options)
        template = processor._template(escapes=self.sanitize_control_tokens is not False)
        chat = template.render_example(example.messages, example.media, variables, example.first_trained)
        # A row ends with its last answer, and `max_length` may end it as early as its first.
        must_fit = 0 if not chat.answers else chat.answers[0][0] if self.max_length else chat.answers[-1][1]
        [read] = processor._read_chats([chat], None, None, options, must_fit)
        inputs = processor._text_inputs([read], options, [chat.answers])

        is_answer = torch.tensor(inputs.pop("assistant_masks")[0], dtype=torch.bool)
        length = self._length(is_answer)
        tokens = {name: torch.tensor(values[:length]) for name, [values] in inputs.items()}
        tokens["labels"] = swap_labels(tokens["input_ids"].where(is_answer[:length], IGNORED), processor._label_swaps)
        kept = torch.isin(tokens["input_ids"], torch.tensor([*processor._placeholder_ids])).sum()
        ends = accumulate(item.placeholders for item in read.media)
        return _Encoded(tokens, [item for item, end in zip(read.media, ends, strict=True) if end <= kept])

    def _length(self, is_answer: torch.Tensor) -> int:
        """Nothing after the last answer token can change the loss. Answers hold no pictures, so none is cut there."""
        answers = is_answer.nonzero().flatten().tolist()
        if not answers:
            raise ValueError("The chat template marks none of it as an answer.")
        if self.max_length is not None and answers[-1] >= self.max_length:
            if answers[0] >= self.max_length:
                raise ValueError(
                    f"Its prompt takes {answers[0]} tokens, so max_length={self.max_length} leaves no answer. "
                    "Raise max_length, or make its pictures and videos smaller."
                )
            warnings.warn(f"max_length={self.max_length} cuts the answers of some rows short.", stacklevel=1)
            answers = [column for column in answers if column < self.max_length]
        if (context := self.processor.context_length) and answers[-1] >= context:
            raise ValueError(
                f"It has {answers[-1] + 1} tokens, and the model's context holds {context}. Set max_length within that."
            )
        return answers[-1] + 1

    def _pad(self, rows: list[dict[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
        width = max(len(row["input_ids"]) for row in rows)
        width += -width % (self.pad_to_multiple_of or 1)
        fillers = {"input_ids": self.processor.tokenizer.pad_token_id or 0, "labels": IGNORED}
        return {
            name: torch.stack(
                [F.pad(row[name], (0, width - len(row[name])), value=fillers.get(name, 0)) for row in rows]
            )
            for name in rows[0]
        }
