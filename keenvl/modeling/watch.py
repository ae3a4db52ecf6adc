"""Noticing that a model has changed, cheaply enough to look before every step."""

import functools
import math
import threading
import time
import uuid
import weakref
from collections.abc import Sequence
from itertools import chain, repeat
from operator import attrgetter, contains
from typing import Any

from torch import Tensor, UntypedStorage, nn
from torch.nn.modules.module import _has_any_global_hook
from torch.optim.optimizer import register_optimizer_step_post_hook

from keenvl.modeling.layers.context import is_observed
from keenvl.modeling.layers.weights import is_plain_lora

_CAPTURABLE = {nn.Linear, nn.Embedding, nn.LayerNorm, nn.ModuleList, nn.ModuleDict, nn.ParameterDict, nn.Identity}
_OWN_PACKAGE = __name__.removesuffix("watch")


@functools.cache
def _optimizer_steps() -> list[int]:
    """How many any optimiser has taken. A fused one, such as `Trainer`'s default, leaves no mark on the weights."""
    steps = [0]
    register_optimizer_step_post_hook(lambda *unused: steps.__setitem__(0, steps[0] + 1))
    return steps


def optimizer_steps() -> int:
    return _optimizer_steps()[0]


_last_hidden_write = [0]


def note_hidden_write(*unused: object) -> None:
    """For writes that leave no mark: PEFT's go through `.data`, and a weight made in inference mode counts none."""
    _last_hidden_write[0] = uuid.uuid4().int


def _has_hooks(module: nn.Module) -> bool:
    """Other than accelerate's, which replace `forward` and only move tensors."""
    return is_observed(module) and bool(module._forward_pre_hooks or module._forward_hooks)


def is_adapter_layer(module: nn.Module) -> bool:
    """Whether `module` is one of PEFT's wrappers, which choose among adapters."""
    return "_active_adapter" in vars(module)


def adapter_layers(model: nn.Module) -> list[Any]:
    return list(filter(is_adapter_layer, model.modules()))


def _adapter_state(layer: Any) -> object:
    state = vars(layer)
    choice = str(state["_active_adapter"]), state.get("_disable_adapters"), *state.get("merged_adapters", ())
    return *choice, *state.get("scaling", {}).items()


def _is_capturable(module: nn.Module) -> bool:
    """Whether all that decides which kernels `module` launches is watched."""
    kind = type(module)
    is_known = kind in _CAPTURABLE or kind.__module__.startswith(_OWN_PACKAGE) or is_plain_lora(module)
    weights_are_plain = all(type(it) is nn.Parameter for it in module._parameters.values() if it is not None)
    return (is_known or (kind is nn.Dropout and not module.training)) and weights_are_plain and not is_observed(module)


class Watch:
    """Gives a new `layout` after any change of modules, hooks, adapters or weights' addresses, and new `weights` also
    after a write to a weight. PyTorch does not record one through `.data`, which needs `note_hidden_write`.

    Walking a tree of modules takes milliseconds. So it keeps flat lists of their dictionaries, and walks again only
    when what those hold has changed. It holds the model itself nowhere, which would keep that from being freed.
    """

    def __init__(self, children: Sequence[str] | None = None) -> None:
        """It watches the model's own hooks, and these `children` of it, or all."""
        self._names, self._lock = children, threading.Lock()
        self._states: list[dict[str, Any]] = []
        self._children: list[dict[str, Any]] = []
        self._hooks: list[dict[int, Any]] = []
        self._weights: list[dict[str, Any]] = []
        self._adapters: list[nn.Module] = []
        self._dropouts: list[nn.Module] = []
        self._storages: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
        self._storage_count, self._looked_at = 0, -math.inf
        self._seen: tuple[object, ...] = ()
        self._writes: list[int] = []
        self.layout = self.weights = 0
        self.is_observed = self.is_hooked = self.is_capturable = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Watch, (self._names,)

    def look(self, model: nn.Module, *settings: object, max_age: float = 0) -> None:
        """A look of the last `max_age` seconds will do, unless a weight that a graph would read has been freed."""
        with self._lock:
            now = time.monotonic()
            if now - self._looked_at < max_age and len(self._storages) == self._storage_count:
                return
            seen, weights = self._describe(model, settings)
            if seen != self._seen:
                self._walk(model)
                self._seen, weights = self._describe(model, settings)
                self.layout = self.weights = uuid.uuid4().int
            try:
                writes = list(map(attrgetter("_version"), weights))
            except RuntimeError:  # a weight made in inference mode counts none
                writes = [0 if weight.is_inference() else weight._version for weight in weights]
            if (writes := writes + _optimizer_steps() + _last_hidden_write) != self._writes:
                self._writes, self.weights = writes, uuid.uuid4().int
            self._looked_at = now

    def trained(self) -> list[bool]:
        """Which of the weights that the last look found require gradients."""
        return [it is not None and it.requires_grad for held in self._weights for it in held.values()]

    def has_other_hooks(self) -> bool:
        """Than `is_observed` tells of: those of the backward pass, and those on all modules."""
        return bool(_has_any_global_hook()) or any(
            state["_backward_hooks"] or state["_backward_pre_hooks"] for state in self._states
        )

    def _describe(self, model: nn.Module, settings: object) -> tuple[tuple[object, ...], list[Any]]:
        plain = nn.Parameter
        weights = [it for it in chain.from_iterable(map(dict.values, self._weights)) if type(it) is plain]
        seen = (
            list(chain.from_iterable(map(dict.values, self._children))),
            list(chain.from_iterable(filter(None, self._hooks))),
            list(map(contains, (vars(model), *self._states), repeat("forward"))),
            list(map(Tensor.data_ptr, weights)),
            len(self._storages),  # a new weight may take the address of the one that it replaced
            list(map(_adapter_state, self._adapters)),
            [dropout.training for dropout in self._dropouts],
            settings,
        )
        return seen, weights

    def _walk(self, model: nn.Module) -> None:
        children = [child for name, child in model.named_children() if self._names is None or name in self._names]
        modules = [module for child in children for module in child.modules()]
        self._states = list(map(vars, modules))
        self._children = [module._modules for module in (model, *modules) if module._modules]
        self._weights = [module._parameters for module in modules if module._parameters]
        self._hooks = [it for module in (model, *modules) for it in (module._forward_pre_hooks, module._forward_hooks)]
        self._adapters = list(filter(is_adapter_layer, modules))
        self._dropouts = [module for module in modules if isinstance(module, nn.Dropout)]
        # accelerate makes an offloaded weight anew for each call, and FSDP a sharded one.
        lasting = [it for held in self._weights for it in held.values() if type(it) is nn.Parameter and not it.is_meta]
        self._storages = weakref.WeakSet(weight.untyped_storage() for weight in lasting)
        self._storage_count = len(self._storages)
        self.is_observed = any(map(is_observed, (model, *modules)))
        self.is_hooked = any(map(_has_hooks, (model, *modules)))
        self.is_capturable = all(map(_is_capturable, (model, *modules)))
