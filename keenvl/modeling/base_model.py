"""What `AutoModel` gives: a family's backbone as a model of its own.

Checkpoints, quantisation and placement all name a whole model's parameters. So a whole model without its head does the
loading and the saving, around the same modules.
"""

import copy
import functools
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import transformers
from torch import Tensor, nn
from transformers import BitsAndBytesConfig, PreTrainedConfig, PreTrainedModel

from keenvl.configuration.description import Unsupported
from keenvl.modeling.backbone import Backbone
from keenvl.modeling.checkpoint.fallback import stock_class_for
from keenvl.modeling.checkpoint.layout import Stored
from keenvl.modeling.checkpoint.options import config_of
from keenvl.modeling.model import VisionLanguageModel

_PREFIX = "model."
_OWN_BACKENDS = ("auto", "triton")
_SPLITTING = ("distributed_config", "tp_plan", "tp_size")
# What accelerate puts on a module, bound to that very object.
_BOUND = ("_hf_hook", "_old_forward", "forward", "to", "cuda", "npu", "mlu", "sdaa", "musa", "xpu")


class _Headless(VisionLanguageModel):
    base_class: ClassVar[Any]
    model: Any
    has_head = False

    @classmethod
    def can_generate(cls) -> bool:
        return False

    def is_carried(self, name: str) -> bool:
        return "lm_head" in name.split(".") or super().is_carried(name)

    @functools.cached_property
    def base(self) -> Any:
        base = object.__new__(self.base_class)
        base._take_over(self)
        return base

    def load_adapter(self, *args: Any, **kwargs: Any) -> Any:
        """The last step of `from_pretrained` for an adapter, whose names are the base model's."""
        return self.base.load_adapter(*args, **kwargs)

    def get_adapter_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.model.get_adapter_state_dict(*args, **kwargs)

    def base_layout(self, name: str, tensor: Tensor) -> list[Stored]:
        """The base model's state dict, which `Trainer` expects to find when it resumes."""
        return [Stored(name.removeprefix(_PREFIX), tensor)]


def _with_whole_names(options: Mapping[str, Any]) -> dict[str, Any]:
    """`from_pretrained`'s options name the base model's modules."""
    options = dict(options)
    if isinstance(places := options.get("device_map"), dict):
        options["device_map"] = {name and _PREFIX + name: place for name, place in places.items()}
    if isinstance(given := options.get("quantization_config"), BitsAndBytesConfig) and given.llm_int8_skip_modules:
        options["quantization_config"] = settings = copy.copy(given)
        settings.llm_int8_skip_modules = [start + it for it in given.llm_int8_skip_modules for start in ("", _PREFIX)]
    return options


def _of_the_whole(name: str) -> Callable[..., Any]:
    def method(self: "BaseModel", *args: Any, **kwargs: Any) -> Any:
        return getattr(self._whole(), name)(*args, **kwargs)

    return method


class BaseModel(PreTrainedModel, Backbone):
    """A family's class has the name of transformers' own, and derives from this and then from its backbone."""

    with_head: ClassVar[type[VisionLanguageModel]]
    _headless: ClassVar[Any]

    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _supports_sdpa = True

    def __init_subclass__(cls, **kwargs: Any) -> None:
        for name in ("config_class", "input_modalities", "_no_split_modules", "_skip_keys_device_placement"):
            setattr(cls, name, getattr(cls.with_head, name))
        super().__init_subclass__(**kwargs)
        members = {"base_class": cls, "config_class": cls.config_class, "__module__": __name__}
        cls._headless = type(f"Headless{cls.__name__}", (_Headless, cls.with_head), members)

    def __init__(self, config: PreTrainedConfig) -> None:
        self._take_over(self._headless(config))

    def _take_over(self, whole: _Headless) -> None:
        """Take the backbone's modules, and what transformers has noted on the model around it."""
        state = vars(whole) | vars(whole.model)
        self.__dict__.update({name: value for name, value in state.items() if name not in (*_BOUND, "_carried")})
        if places := state.get("hf_device_map"):
            self.hf_device_map = {f"{name}.".removeprefix(_PREFIX)[:-1]: place for name, place in places.items()}
        if "_hf_hook" in state:
            from accelerate.hooks import AlignDevicesHook, add_hook_to_module

            add_hook_to_module(self, AlignDevicesHook(io_same_device=True, skip_keys=self._skip_keys_device_placement))

    def _whole(self) -> _Headless:
        """Not kept: each would hold the other, and `del` would no longer free the weights."""
        whole: Any = object.__new__(self._headless)
        vars(whole).update({name: value for name, value in vars(self).items() if name not in _BOUND})
        nn.Module.__init__(whole)
        vars(whole).update(_modules={"model": self}, layout_names=("base_layout",), _layout_read=0)
        return whole

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *model_args: Any, **kwargs: Any) -> Any:
        """As the whole model's method. The checkpoint may be of either, and its head is passed by."""
        source = pretrained_model_name_or_path
        try:
            if any(kwargs.get(name) is not None for name in _SPLITTING):
                raise Unsupported("keenvl splits only a model with its head.")
            loaded = cls._headless.from_pretrained(source, *model_args, **_with_whole_names(kwargs))
        except Unsupported as reason:
            stock, config = stock_class_for(cls, config_of(cls, source, kwargs), reason)
            return stock.from_pretrained(source, *model_args, **kwargs | {"config": config})
        return (loaded[0].base, loaded[1]) if isinstance(loaded, tuple) else loaded.base

    @classmethod
    def _from_config(cls, config: PreTrainedConfig, **kwargs: Any) -> Any:
        """transformers' class, since its own models build parts with `AutoModel.from_config` and then load them."""
        if (stock := getattr(transformers, cls.__name__, None)) is None:  # a user's subclass
            return super()._from_config(config, **kwargs)
        for choice in ("attn_implementation", "experts_implementation"):
            if getattr(config, f"_{choice}") in _OWN_BACKENDS:  # the config of a model of ours, which keeps it
                config, kwargs = copy.deepcopy(config), {choice: None} | kwargs
        return stock._from_config(config, **kwargs)

    def save_pretrained(
        self, save_directory: Any, is_main_process: bool = True, state_dict: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        """As the whole model's method, but the tensors have the names and shapes of this one's state dict."""
        if state_dict is not None and not self._hf_peft_config_loaded:
            state_dict = {_PREFIX + name: tensor for name, tensor in state_dict.items()}
        self._whole().save_pretrained(save_directory, is_main_process, state_dict, *args, **kwargs)

    get_input_embeddings, set_input_embeddings = Backbone.get_input_embeddings, Backbone.set_input_embeddings
    _init_weights = _of_the_whole("_init_weights")
    backends_used = _of_the_whole("backends_used")
    resize_token_embeddings = _of_the_whole("resize_token_embeddings")
    set_attn_implementation = _of_the_whole("set_attn_implementation")
    set_experts_implementation = _of_the_whole("set_experts_implementation")
