"""`keenvl ask` and `keenvl chat`."""

import io
import json
import re
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from keenvl.cli.options import Adapter, GpuMemory, KvCacheDtype, ModelOption, Quantize, default_model

MaxNewTokens = Annotated[int, typer.Option(min=1, help="The longest answer, in tokens.")]
_COMMANDS = '"/attach FILE" adds to the next message, "/clear" starts again, and "/quit" leaves.'


def _read_schema(path: Path) -> dict[str, Any]:
    try:
        schema = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(schema, dict):
        raise ValueError(f"{path} must hold a JSON Schema, which is an object.")
    return schema


def ask(
    arguments: Annotated[
        list[str], typer.Argument(metavar="FILE... QUESTION", help="Pictures, PDFs or videos, then the question.")
    ],
    model: ModelOption = None,
    max_new_tokens: MaxNewTokens = 2048,
    quantize: Quantize = None,
    kv_cache_dtype: KvCacheDtype = None,
    gpu_memory: GpuMemory = None,
    adapter: Adapter = None,
    schema: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A JSON Schema. Only JSON that follows it is printed.")
    ] = None,
) -> None:
    """Answer one question about pictures, documents or videos."""
    from keenvl.cli.attachments import attachment, looks_like_file
    from keenvl.cli.conversation import Conversation
    from keenvl.loading import NamedModel

    *files, question = arguments
    if looks_like_file(question):
        raise ValueError(f'The last argument is the question, and {question} looks like a file. Add a question, or "".')
    attachments = [attachment(file) for file in files]
    form = None if schema is None else _read_schema(schema)
    named = NamedModel.of(model, adapter, default_model, kv_cache_dtype)
    conversation = Conversation(named, max_new_tokens, quantize, gpu_memory)
    if form is None:
        conversation.say(attachments, question)
    else:
        typer.echo(conversation.extract(attachments, question, form))


def chat(
    files: Annotated[list[str] | None, typer.Argument(metavar="[FILE]...", help="For the first message.")] = None,
    model: ModelOption = None,
    max_new_tokens: MaxNewTokens = 2048,
    quantize: Quantize = None,
    kv_cache_dtype: KvCacheDtype = None,
    gpu_memory: GpuMemory = None,
    adapter: Adapter = None,
) -> None:
    """Hold a conversation. "/attach FILE" adds to the next message, "/clear" starts again, and "/quit" leaves."""
    from keenvl.cli.attachments import attachment, typed_sources
    from keenvl.cli.conversation import Conversation
    from keenvl.loading import NamedModel

    attachments = [attachment(file) for file in files or ()]
    named = NamedModel.of(model, adapter, default_model, kv_cache_dtype)
    conversation = Conversation(named, max_new_tokens, quantize, gpu_memory)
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
            elif typed := re.fullmatch(r"/attach\s+(.+)", line):
                attachments += [attachment(source) for source in typed_sources(typed[1])]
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
