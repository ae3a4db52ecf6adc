"""transformers' server, made to load our classes and to open nothing that a request names."""

import logging
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from transformers.cli.serve import Serve
from transformers.cli.serving.model_manager import ModelLoader
from transformers.cli.serving.utils import parse_model_id

from keenvl.cli.loading import load_config
from keenvl.processing.auto import AutoProcessor
from keenvl.processing.media.limits import MediaLimits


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
        return generate(
            **arguments | {"tokenizer": tokenizer}
        )  # the server passes the processor, on which `stop` fails

    model.generate, model.decision_pipeline = guarded_generate, _NoDecisions()


class Loader(ModelLoader):
    """The server pickles this for the model's process, where unpickling imports keenvl and so registers our classes."""

    def __init__(self, load_model: Callable[[str, Any], Any], limits: MediaLimits) -> None:
        """`load_model` takes a name and a config, and must pickle: bind its options with `functools.partial`."""
        super().__init__()
        self._load, self._limits = load_model, limits

    def load_processor(self, model_id: str) -> Any:
        return AutoProcessor.from_pretrained(parse_model_id(model_id)[0], limits=self._limits)

    def load_model_and_processor(self, model_id: str, on_progress: Any = None) -> tuple[Any, Any]:
        name = parse_model_id(model_id)[0]
        try:
            model, processor = self._load(name, load_config(name)), self.load_processor(model_id)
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

    try:
        Server(force_model=name, host=host, port=port)
    except RuntimeError as error:  # how the model's process reports that it could not load, or has died
        raise OSError(str(error)) from error
