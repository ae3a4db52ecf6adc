"""Three look-ups in TRL's trainers that go past the Auto classes, and so past keenvl.

Given a name, they load the class in `transformers` that the config names, which misreads the published ERNIE files.
Their default processor is the one that the files name, which for LightOnOCR is Pixtral's. And SFTTrainer refuses
`assistant_only_loss` for a template that it does not know. TRL has no hook for these, so they are wrapped once it is
imported. For a checkpoint that is not ours, each does what it did.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

from transformers import AutoConfig, AutoModelForImageTextToText

from keenvl.integrations.auto_processor import AutoProcessor
from keenvl.integrations.pipeline import is_ours


def _is_our_checkpoint(name: str, options: dict[str, Any]) -> bool:
    """False too after `keenvl.unregister()`."""
    options = {key: options[key] for key in ("revision", "subfolder", "token", "trust_remote_code") if key in options}
    return is_ours(AutoConfig.from_pretrained(name, **options))


def _loading_our_models(load: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(load)
    def wrapped(name: str, **options: Any) -> Any:
        if _is_our_checkpoint(name, options):
            options.setdefault("architecture", AutoModelForImageTextToText)
        return load(name, **options)

    return wrapped


def _loading_our_processors(auto: Any) -> type:
    class Processors(auto):
        @classmethod
        def from_pretrained(cls, name: str, **options: Any) -> Any:
            return (AutoProcessor if _is_our_checkpoint(name, options) else auto).from_pretrained(name, **options)

    return Processors


def _keeping_our_templates(find_template: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(find_template)
    def wrapped(processor: Any, **options: Any) -> Any:
        # Our processors find the answers in any template, and None tells TRL to keep the one in use.
        return None if is_ours(processor) else find_template(processor, **options)

    return wrapped


_LOADERS = {"create_model_from_path": _loading_our_models, "AutoProcessor": _loading_our_processors}
# By module, what is wrapped in it.
WRAPPERS: dict[str, dict[str, Any]] = {
    "trl.trainer.sft_trainer": _LOADERS | {"get_training_chat_template": _keeping_our_templates},
    **{f"trl.trainer.{method}_trainer": _LOADERS for method in ("dpo", "grpo", "kto", "rloo")},
}


def _adapt(module: ModuleType) -> None:
    if not vars(module).get("_adapted_by_keenvl"):
        wrappers = WRAPPERS[module.__name__].items()
        wrapped = {name: wrap(vars(module)[name]) for name, wrap in wrappers if name in vars(module)}
        vars(module).update(wrapped, _adapted_by_keenvl=True)


class _AdaptingLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _adapt(module)


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name in WRAPPERS else None
        if spec is None or not isinstance(spec.loader, SourceFileLoader):
            return None
        spec.loader = _AdaptingLoader(name, spec.loader.path)
        return spec


def adapt_trl() -> None:
    """Now if TRL is loaded, or else when it is. Importing it here would add seconds to `import keenvl`."""
    for name in WRAPPERS.keys() & sys.modules.keys():
        _adapt(sys.modules[name])
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)
