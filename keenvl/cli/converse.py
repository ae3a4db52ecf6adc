"""`keenvl ask` and `keenvl chat`."""

import functools
import io
import re
import sys
from typing import Annotated, Any

import typer
from transformers import DynamicCache, TextStreamer

from keenvl.cli.attachments import attachment, looks_like_file, typed_sources
from keenvl.cli.loading import GpuMemory, ModelOption, Quantize, default_model, load_config, load_model
from keenvl.integrations.auto_processor import AutoProcessor

MaxNewTokens = Annotated[int, typer.Option(min=1, help="The longest answer, in tokens.")]
_COMMANDS = '"/attach FILE" adds to the next message, "/clear" starts again, and "/quit" leaves.'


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
    if looks_like_file(question):
        raise ValueError(f'The last argument is the question, and {question} looks like a file. Add a question, or "".')
    attachments = [attachment(file) for file in files]
    Conversation(model, max_new_tokens, quantize, gpu_memory).say(attachments, question)


def chat(
    files: Annotated[list[str] | None, typer.Argument(metavar="[FILE]...", help="For the first message.")] = None,
    model: ModelOption = None,
    max_new_tokens: MaxNewTokens = 2048,
    quantize: Quantize = None,
    gpu_memory: GpuMemory = None,
) -> None:
    """Hold a conversation. "/attach FILE" adds to the next message, "/clear" starts again, and "/quit" leaves."""
    attachments = [attachment(file) for file in files or ()]
    conversation = Conversation(model, max_new_tokens, quantize, gpu_memory)
    conversation.model  # noqa: B018 (a model that cannot load should end the command, not one turn)
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")  # so bad bytes fail their own turn, not the reading of lines
    while True:
        try:
            line = input("> " if sys.stdin.isatty() else "").removeprefix("\ufeff").strip()
        except EOFError:
            return
        sent: list[dict[str, Any]] = []
        try:
            if line in ("/quit", "/exit"):
                return
            if line == "/clear":
                conversation.messages, attachments = [], []
            elif named := re.fullmatch(r"/attach\s+(.+)", line):
                attachments += [attachment(source) for source in typed_sources(named[1])]
            elif re.fullmatch(r"/[\w?-]*", line):
                typer.echo(_COMMANDS, err=True)
            elif line:
                attachments, sent = [], attachments  # if they were kept, a bad one would fail every later turn
                conversation.say(sent, line)
        except (ValueError, OSError) as error:
            loss = " That turn was dropped, with its attachments." if sent else ""
            typer.echo(f"keenvl: {' '.join(str(error).split())}{loss}", err=True)
        except KeyboardInterrupt:
            typer.echo(f"\nStopped. That turn was dropped{', with its attachments' if sent else ''}.", err=True)
