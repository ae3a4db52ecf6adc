"""`keenvl ask` and `keenvl chat`."""

import functools
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from transformers import DynamicCache, TextStreamer

from keenvl.cli.loading import GpuMemory, ModelOption, Quantize, default_model, load_config, load_model
from keenvl.processing.auto import AutoProcessor
from keenvl.processing.media.limits import DEFAULT_LIMITS
from keenvl.processing.media.sources import VIDEO, open_source

MaxNewTokens = Annotated[int, typer.Option(min=1, help="The longest answer, in tokens.")]
# For the video formats that have no signature of their own at the start of the file.
_VIDEO_SUFFIXES = {".ts", ".mts", ".m2ts", ".mpg", ".mpeg", ".wmv", ".ogv", ".mxf", ".y4m"}


def _attachment(source: str) -> dict[str, Any]:
    """A message item for a path or URL, which is read once however many turns follow."""
    with open_source(source, DEFAULT_LIMITS) as media:
        is_video = media.content == VIDEO or (media.content is None and Path(source).suffix.lower() in _VIDEO_SUFFIXES)
        kind = "video" if is_video else "image"
        return {"type": kind, kind: source if Path(source).is_file() else media.file.read()}


class _Printer(TextStreamer):
    """Prints an answer as it comes, without the space that some models open it with."""

    started = False

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        text = text if self.started else text.lstrip()
        self.started = self.started or bool(text)
        super().on_finalized_text(text, stream_end)


class Conversation:
    def __init__(self, name: str | None, max_new_tokens: int, quantize: str | None, gpu_memory: float | None) -> None:
        self.name, self.max_new_tokens = name or default_model(), max_new_tokens
        self.quantize, self.gpu_memory = quantize, gpu_memory
        self.config = load_config(self.name)
        self.processor = AutoProcessor.from_pretrained(self.name)
        self.messages: list[dict[str, Any]] = []
        self.cache = DynamicCache()

    @functools.cached_property
    def model(self) -> Any:
        """Loaded late, so that a bad file is reported before the wait."""
        return load_model(self.name, self.config, self.quantize, self.gpu_memory)

    def say(self, attachments: list[dict[str, Any]], text: str) -> None:
        """Stream the answer. If this fails, the conversation is as it was."""
        messages = [*self.messages, {"role": "user", "content": [*attachments, {"type": "text", "text": text}]}]
        inputs = self.processor.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        )
        length = inputs["input_ids"].shape[1]
        limit = max(1, min(self.max_new_tokens, self.config.text_config.max_position_embeddings - length))
        printer = _Printer(self.processor.tokenizer, skip_prompt=True, skip_special_tokens=True)
        tokens = self.model.generate(
            **inputs.to(self.model.device), cache=self.cache, max_new_tokens=limit, streamer=printer
        )[0, length:]
        if len(tokens) == limit:
            cause = "--max-new-tokens" if limit == self.max_new_tokens else "the model's context"
            typer.echo(f"The answer reached {limit} tokens, the limit that {cause} sets.", err=True)
        answer = self.processor.decode(tokens, skip_special_tokens=True).strip()
        self.messages = [*messages, {"role": "assistant", "content": [{"type": "text", "text": answer}]}]


def ask(
    arguments: Annotated[
        list[str], typer.Argument(metavar="FILE... QUESTION", help="Pictures, PDFs or videos, then the question.")
    ],
    model: ModelOption = None,
    max_new_tokens: MaxNewTokens = 2048,
    quantize: Quantize = None,
    gpu_memory: GpuMemory = None,
) -> None:
    """Answer one question about pictures, documents or videos."""
    *files, question = arguments
    if Path(question).suffix and len(question) < 256 and Path(question).is_file():
        raise ValueError(f'The last argument is the question, and {question} is a file. Pass "" to ask nothing.')
    attachments = [_attachment(file) for file in files]
    Conversation(model, max_new_tokens, quantize, gpu_memory).say(attachments, question)


def chat(
    files: Annotated[list[str] | None, typer.Argument(metavar="[FILE]...", help="For the first message.")] = None,
    model: ModelOption = None,
    max_new_tokens: MaxNewTokens = 2048,
    quantize: Quantize = None,
    gpu_memory: GpuMemory = None,
) -> None:
    """Hold a conversation. "/attach FILE" adds to the next message, "/clear" starts again, and "/quit" leaves."""
    attachments = [_attachment(file) for file in files or ()]
    conversation = Conversation(model, max_new_tokens, quantize, gpu_memory)
    conversation.model  # noqa: B018 (a model that cannot load should end the command, not one turn)
    while True:
        try:
            line = input("> " if sys.stdin.isatty() else "").strip()
        except EOFError:
            return
        command, _, argument = line.partition(" ")
        try:
            if line == "/quit":
                return
            if line == "/clear":
                conversation.messages, attachments = [], []
            elif command == "/attach":
                attachments.append(_attachment(str(Path(argument).expanduser()) if argument[:1] == "~" else argument))
            elif line:
                attachments, sent = [], attachments
                conversation.say(sent, line)
        except (ValueError, OSError) as error:
            typer.echo(f"keenvl: {error}", err=True)
        except KeyboardInterrupt:
            typer.echo("\nStopped. That turn was dropped.", err=True)
