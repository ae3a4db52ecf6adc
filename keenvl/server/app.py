"""transformers' server, made to load our classes, to open nothing that a request names and to ignore none of it."""

import json
import logging
from collections.abc import Callable, Collection
from typing import Any, NoReturn

import torch
from transformers.cli.serve import Serve
from transformers.cli.serving import chat_completion, completion, response
from transformers.cli.serving.model_manager import ModelLoader
from transformers.cli.serving.utils import BaseHandler, parse_model_id, prompt_length

# Fields that would change the answer and that the server does not read, with the values at which they change nothing.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("n", "best_of"), (1,)),
    **dict.fromkeys(("background", "echo", "logprobs", "presence_penalty", "top_logprobs"), (0,)),
    **dict.fromkeys(("audio", "conversation", "image", "moderation", "previous_response_id"), ()),
    **dict.fromkeys(("max_tool_calls", "reasoning_effort", "web_search_options"), ()),
    **dict.fromkeys(("context_management", "functions", "include"), ([],)),
    **dict.fromkeys(("function_call", "tool_choice"), ("auto", "none")),
    "modalities": (["text"],),
    "reasoning": ({},),
    "response_format": ({"type": "text"},),
    "text": ({}, {"format": {"type": "text"}}),
    "truncation": ("disabled",),
    "verbosity": ("medium",),
}
_MESSAGE_KEYS = frozenset({"role", "content", "name", "reasoning_content", "tool_calls", "tool_call_id"})
# What clients attach to messages and items for their own or a provider's bookkeeping.
_LABELS = frozenset({"annotations", "cache_control", "filename", "id", "logprobs", "phase", "status"})


def _check_keys(given: dict[str, Any], read: Collection[str], what: str) -> None:
    if unread := sorted(key for key, value in given.items() if value and key not in {"type", *read, *_LABELS}):
        raise ValueError(f"keenvl serve cannot read {', '.join(unread)} in {what}.")


def _as_processor_item(item: Any) -> Any:
    """Bring OpenAI's forms to the processor's. It refuses the types and options that it does not know."""
    if isinstance(item, str):
        return {"type": "text", "text": item}
    kind = item.get("type")
    if kind in ("text", "input_text", "output_text"):
        _check_keys(item, {"text"}, "a text item")
        return {"type": "text", "text": item.get("text")}
    if kind == "file" and isinstance(item.get("file"), dict):
        item = item | {"file": None} | item["file"]
    if item.get("file_id"):
        raise ValueError("keenvl serve stores no files, so it cannot read a file_id. Send the content as a data URI.")
    names = {"file_data": "base64", "file_url": "url"}
    item = {names.get(key, key): value for key, value in item.items() if value is not None and key not in _LABELS}
    return item | {"type": "image"} if kind in ("file", "input_file", "input_image") else item


class _Strict(BaseHandler):
    """Comes before each of the server's handlers. The server answers a ValueError with status 400."""

    _neutral = _NEUTRAL

    async def handle_request(self, body: dict[str, Any], request_id: str) -> Any:
        try:
            return await super().handle_request(body, request_id)
        except KeyError as error:  # the handlers take the shape of a request on trust
            raise ValueError(f"The request lacks {error}.") from error
        except (TypeError, AttributeError) as error:
            raise ValueError(f"The request cannot be read: {error}") from error

    def _validate_request(self, body: dict[str, Any]) -> None:
        try:
            json.dumps(body, ensure_ascii=False).encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"The request holds the lone surrogate {error.object[error.start]!r}.") from None
        for name, neutral in self._neutral.items():
            if body.get(name) not in (None, *neutral):
                raise ValueError(f"keenvl serve does not support {name}={json.dumps(body[name])}.")
        settings = body.get("generation_config")
        if settings is not None and not (isinstance(settings, str) and settings.lstrip().startswith("{")):
            raise ValueError("generation_config must be a string that holds a JSON object.")
        super()._validate_request(body)
        if body.get("tool_choice") == "none":
            body.pop("tools", None)

    def get_processor_inputs_from_messages(self, messages: list[dict[str, Any]], modality: Any) -> list[dict[str, Any]]:
        """transformers' version skips the items and keys that it does not know, so it gets only the tool calls."""
        converted = []
        for message in messages:
            _check_keys(message, _MESSAGE_KEYS, "a message")
            (parsed,) = super().get_processor_inputs_from_messages([message | {"content": None}], modality)
            content = message.get("content") or []
            parsed["content"] = list(map(_as_processor_item, content if isinstance(content, list) else [content]))
            converted.append({key: message[key] for key in message.keys() & _MESSAGE_KEYS} | parsed)
        return converted

    def _build_generation_kwargs(self, body: dict[str, Any], defaults: Any) -> dict[str, Any]:
        settings = super()._build_generation_kwargs(body | {"logit_bias": None}, defaults)
        if biases := body.get("logit_bias"):  # `generate` refuses a bias that is a whole number
            settings["sequence_bias"] = {(int(token),): float(bias) for token, bias in biases.items()}
        return settings

    def _check_prompt_length(self, engine: Any, inputs: Any) -> None:
        context, length = self.generation_state.context_length(engine.model_config), prompt_length(inputs)
        if length >= context:
            raise ValueError(
                f"The prompt has {length} tokens, and the model takes at most {context} for prompt and answer together."
            )

    def _log_request(self, request_id: str, engine: Any, inputs: Any, settings: dict[str, Any], *rest: Any) -> None:
        """Ends the answer with the context. No other step of every handler has both the prompt and the settings."""
        room = self.generation_state.context_length(engine.model_config) - prompt_length(inputs)
        if settings["max_new_tokens"] is None or settings["max_new_tokens"] > room:
            settings["max_new_tokens"] = room
        super()._log_request(request_id, engine, inputs, settings, *rest)


class _ChatHandler(_Strict, chat_completion.ChatCompletionHandler):
    pass


class _CompletionHandler(_Strict, completion.CompletionHandler):
    pass


class _ResponseHandler(_Strict, response.ResponseHandler):
    _neutral = _NEUTRAL | {"prompt": ()}  # here it names a stored template

    def _normalize_input(self, body: dict[str, Any]) -> list[dict[str, Any]]:
        """transformers' version drops a message's other keys, and writes `instructions` over a system message."""
        messages = [item for item in body["input"] if "role" in item] if isinstance(body["input"], list) else []
        for message in messages:
            _check_keys(message, {"role", "content"}, "a message")
        if body.get("instructions") and messages and messages[0]["role"] == "system":
            raise ValueError("Give instructions or a system message, not both.")
        return super()._normalize_input(body)


class _NoDecisions:
    """In place of the pipeline behind /v1/systemone, which opens paths and URLs itself, past the processor's limits."""

    def preprocess(self, request: Any) -> NoReturn:
        raise ValueError("keenvl serve does not answer /v1/systemone.")


def _guard(model: Any, tokenizer: Any) -> None:
    generate = model.generate

    def guarded_generate(**arguments: Any) -> Any:
        """A request's `generation_config` arrives as arguments, unfiltered."""
        if "custom_generate" in arguments:  # it names a folder or a repository to look into
            raise ValueError("A request cannot set custom_generate.")
        arguments["tokenizer"] = tokenizer  # the server passes the processor, on which `stop` fails
        try:
            return generate(**arguments)
        except TypeError as error:
            raise ValueError(f"Cannot generate with the request's settings: {error}") from error

    model.generate, model.decision_pipeline = guarded_generate, _NoDecisions()


class Loader(ModelLoader):
    """The server pickles this for the model's process, where unpickling imports keenvl and so registers our classes."""

    def __init__(self, load_model: Callable[[str], Any], load_processor: Callable[[str], Any]) -> None:
        """Both take a name, and must pickle: bind their options with `functools.partial`."""
        super().__init__()
        self._load_model, self._load_processor = load_model, load_processor

    def load_processor(self, model_id: str) -> Any:
        return self._load_processor(parse_model_id(model_id)[0])

    def load_model_and_processor(self, model_id: str, on_progress: Any = None) -> tuple[Any, Any]:
        try:
            model, processor = self._load_model(parse_model_id(model_id)[0]), self.load_processor(model_id)
        except (ValueError, OSError, torch.OutOfMemoryError):
            # This process is about to end, and the command prints the cause. A traceback would bury it.
            logging.getLogger(ModelLoader.__module__).disabled = True
            raise
        _guard(model, processor.tokenizer)
        return model, processor


def run_server(name: str, loader: Loader, host: str, port: int) -> None:
    class Server(Serve):
        def run(self, *args: Any, **kwargs: Any) -> None:
            self.loader = loader
            super().run(*args, **kwargs)

    # `Serve.run` takes no handlers: it looks their classes up in these modules.
    chat_completion.ChatCompletionHandler = _ChatHandler
    completion.CompletionHandler = _CompletionHandler
    response.ResponseHandler = _ResponseHandler
    try:
        Server(force_model=name, host=host, port=port)
    except RuntimeError as error:  # how the model's process reports that it could not load, or has died
        raise OSError(str(error)) from error
