"""The conversation behind `ask` and `chat`."""

import functools
from typing import Any

import typer
from torch import Tensor
from transformers import DynamicCache, TextStreamer

from keenvl.engine.grammar import Form, vocabulary_of
from keenvl.engine.params import room_in_context
from keenvl.integrations.families import family_names, model_classes
from keenvl.loading import NamedModel, context_length, stopping_with_its_turn
from keenvl.modeling.model import VisionLanguageModel
from keenvl.ocr.recipes import without_thought
from keenvl.processing.any_model import chat_inputs


class _Printer(TextStreamer):
    """Prints an answer as it comes, without the space that some models open it with.

    Special tokens are printed too, since DocTags and boxes are made of them. Only those around an answer are not.
    """

    def __init__(self, tokenizer: Any, stop_ids: int | list[int] | None) -> None:
        super().__init__(tokenizer, skip_prompt=True)
        self._hidden = {tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id}
        self._hidden.update(stop_ids if isinstance(stop_ids, list | tuple) else [stop_ids])
        self.text = ""

    def put(self, value: Tensor) -> None:
        if self.next_tokens_are_prompt:
            super().put(value)
        else:
            super().put(value.new_tensor([token for token in value.flatten().tolist() if token not in self._hidden]))

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        text = text if self.text else text.lstrip()
        self.text += text
        super().on_finalized_text(text, stream_end)


class Conversation:
    def __init__(self, named: NamedModel, max_new_tokens: int, quantize: str | None, gpu_memory: float | None) -> None:
        self.named, self.max_new_tokens = named, max_new_tokens
        self.quantize, self.gpu_memory = quantize, gpu_memory
        self.processor = named.load_processor()
        self.messages: list[dict[str, Any]] = []
        self.cache = DynamicCache()

    @functools.cached_property
    def model(self) -> Any:
        """Loaded late, so that a bad file is reported before the wait."""
        return stopping_with_its_turn(self.named.load_model(self.quantize, self.gpu_memory), self.processor)

    def extract(self, attachments: list[dict[str, Any]], text: str, schema: dict[str, Any]) -> str:
        """One answer as JSON, without any thought. An answer that was cut is an error."""
        if type(config := self.named.config) not in model_classes():
            raise ValueError(f"--schema needs one of keenvl's own models: {family_names()}.")
        vocabulary_of(self.processor.tokenizer, config.get_text_config().vocab_size).matcher(Form(schema))  # fail early
        messages = [{"role": "user", "content": [*attachments, {"type": "text", "text": text}]}]
        settings = {"schema": schema, "tokenizer": self.processor, "max_new_tokens": self.max_new_tokens}
        inputs = chat_inputs(self.processor, messages)
        (result,) = self.model.generate_batch([inputs], **settings).values()
        if result.error is not None:
            raise ValueError(result.error)
        if result.finish_reason == "length":
            count = len(result.generated_tokens)
            raise ValueError(f"The JSON was not finished after {count} tokens. Raise --max-new-tokens, or bound it.")
        tokenizer = self.processor.tokenizer.backend_tokenizer  # which tidies no spaces
        return without_thought(tokenizer, result.prompt_ids, result.generated_tokens, skip_special_tokens=True)

    def say(self, attachments: list[dict[str, Any]], text: str) -> None:
        """Stream the answer. If this fails, the conversation is as it was."""
        messages = [*self.messages, {"role": "user", "content": [*attachments, {"type": "text", "text": text}]}]
        inputs, config = chat_inputs(self.processor, messages), self.named.config
        start = 1 if config.is_encoder_decoder else inputs["input_ids"].shape[1]
        context = context_length(config)
        limit = min(self.max_new_tokens, room_in_context(start, context)) if context else self.max_new_tokens

        model, settings = self.model, self.model.generation_config
        printer = _Printer(self.processor.tokenizer, settings.eos_token_id)
        streams = (settings.num_beams or 1) == 1  # the best beam is known only at the end
        options = {"max_new_tokens": limit, "streamer": printer if streams else None}
        if isinstance(model, VisionLanguageModel):  # transformers' classes cannot add pictures to a cache
            tokens = model.generate(**inputs.to(model.device), cache=self.cache, **options)[0]
        else:
            tokens = model.generate(**inputs.to(model.device, model.dtype), **options)[0]
        if not streams:
            printer.put(tokens[:start])
            printer.put(tokens[start:])
            printer.end()

        if len(tokens) - start == limit:
            cause = "--max-new-tokens" if limit == self.max_new_tokens else "the model's context"
            typer.echo(f"The answer reached {limit} tokens, the limit that {cause} sets.", err=True)
        self.messages = [*messages, {"role": "assistant", "content": [{"type": "text", "text": printer.text.strip()}]}]
