"""Wrapping names in another library's modules once they are imported. Importing them here would cost seconds."""

import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

# By module, and by "name" or "Class.method" in it, what makes the replacement from the original.
Wrappers = Mapping[str, Mapping[str, Callable[[Any], Any]]]

_wanted: dict[str, Mapping[str, Callable[[Any], Any]]] = {}


def _wrap(module: ModuleType) -> None:
    if vars(module).get("_adapted_by_keenvl"):
        return
    vars(module)["_adapted_by_keenvl"] = True
    for path, wrap in _wanted[module.__name__].items():
        class_name, _, name = path.rpartition(".")
        owner = getattr(module, class_name, None) if class_name else module
        if hasattr(owner, name):
            setattr(owner, name, wrap(getattr(owner, name)))
        else:  # Not an error, which would stop the training of other models too.
            warnings.warn(
                f"keenvl cannot adapt {module.__name__}.{path}, which this version lacks, so that library may load or "
                f"train keenvl's models wrongly. Install the {module.__name__.partition('.')[0]} that keenvl asks for.",
                RuntimeWarning,
                stacklevel=1,
            )


class _WrappingLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        vars(module).pop("_adapted_by_keenvl", None)  # A reload makes the originals anew.
        super().exec_module(module)
        _wrap(module)


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name in _wanted else None
        if spec is None or not isinstance(spec.loader, SourceFileLoader):
            return None
        spec.loader = _WrappingLoader(name, spec.loader.path)
        return spec


def wrap_on_import(wrappers: Wrappers) -> None:
    """Now for the modules that are loaded, and for the others when they are."""
    _wanted.update(wrappers)
    for name in wrappers.keys() & sys.modules.keys():
        _wrap(sys.modules[name])
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)
