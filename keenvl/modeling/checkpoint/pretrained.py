"""`from_pretrained` and `save_pretrained` in the checkpoint's own layout."""

import copy
import dataclasses
import os
import warnings
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from itertools import chain
from typing import Any, ClassVar

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.core_model_loading import WeightRenaming, rename_source_key
from transformers.integrations.accelerate import expand_device_map, load_offloaded_parameter

from keenvl.bundling import add_code
from keenvl.configuration.as_read import was_changed_in_depth
from keenvl.configuration.description import Unsupported
from keenvl.kernels.byte_cache import means_bytes
from keenvl.kernels.packing import Packed, stored, unpack
from keenvl.modeling.adapters import forgetting_a_refused_adapter, refuse_unplaced
from keenvl.modeling.checkpoint.fallback import stock_class_for
from keenvl.modeling.checkpoint.former_names import with_current_names
from keenvl.modeling.checkpoint.layout import Layout, Stored, without_prefix
from keenvl.modeling.checkpoint.options import Settled, checkpoint_of, config_of, settle_options
from keenvl.modeling.checkpoint.placement import Footprint, check_fit, offload_experts, offloaded_names
from keenvl.modeling.checkpoint.quantizer import PackingConfig, make_room_for_packed, packings_of
from keenvl.modeling.checkpoint.reading import LazyParameter, best_fit, open_tensors
from keenvl.modeling.checkpoint.repacking import RepackedParameter, with_experts_as_stored
from keenvl.modeling.checkpoint.writing import stored_tensors, write_config, write_shards
from keenvl.modeling.parallel.shards import LazyShard, Shard
from keenvl.modeling.tower_adapters import adapt_towers_for
from keenvl.saving import Replacement, replacing

_settled: ContextVar[Settled | None] = ContextVar("settled", default=None)


class StoredAsPublished(PreTrainedModel):
    # The names of the methods that are this family's layouts: the published one first, and last the one in which
    # transformers' class holds the parameters, which is what `save_original_format=False` writes.
    layout_names: ClassVar[tuple[str, ...]] = ("transformers_layout",)
    _layout_read = 0
    _tied_copies_read: frozenset[str] = frozenset()
    _carried: Mapping[str, Tensor] = {}
    _shards: Mapping[str, Shard] = {}  # of a split model

    def is_carried(self, name: str) -> bool:
        """Whether a checkpoint's tensor is one that the model does not use, and only writes back when it is saved."""
        return False

    @property
    def kv_cache_dtype(self) -> str:
        """Either "int8", or "auto" for the model's own dtype. It holds for `generate` and for a new `Engine`."""
        return "int8" if self.model.backends.caches_bytes else "auto"

    @kv_cache_dtype.setter
    def kv_cache_dtype(self, name: str) -> None:
        self.model.backends.caches_bytes = means_bytes(name)

    @property
    def layouts(self) -> list[Layout]:
        return [getattr(self, name) for name in self.layout_names]

    def transformers_layout(self, name: str, tensor: Tensor) -> list[Stored]:
        """Which is how we hold them too."""
        return [Stored(name, tensor)]

    def _layouts_to_read(self, is_packed: bool) -> dict[Layout, int]:
        """Every layout that a checkpoint may be in, with the index of the one in which the model then saves."""
        # What is dequantised from a quantised checkpoint is saved as published.
        whole = {self.layouts[-1]: 0} if is_packed else {layout: index for index, layout in enumerate(self.layouts)}
        return whole | {without_prefix(layout, f"{self.base_model_prefix}."): index for layout, index in whole.items()}

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *model_args: Any, **kwargs: Any) -> Any:
        """As transformers' method, but a tensor that is missing or does not fit is an error.

        What keenvl does not implement gives transformers' class, with a warning that says why.

        Without a `dtype`, a CPU that lacks bf16 instructions gets float32, which is several times faster there.
        A `BitsAndBytesConfig` quantises the experts too, and a quantised checkpoint stays so. With
        `device_map="auto"`, experts that do not fit on the GPUs are offloaded one by one.
        `kv_cache_dtype="int8"` halves the KV cache.
        """
        caches_bytes = means_bytes(kwargs.pop("kv_cache_dtype", None))
        source, options = pretrained_model_name_or_path, dict(kwargs)
        checkpoint = checkpoint_of(source, options)
        try:
            token = _settled.set(settle_options(cls, checkpoint, options))
            try:
                loaded = super().from_pretrained(source, *model_args, **options)
                (loaded[0] if isinstance(loaded, tuple) else loaded).model.backends.caches_bytes = caches_bytes
                return loaded
            finally:
                _settled.reset(token)
        except Unsupported as reason:
            stock, config = stock_class_for(cls, config_of(cls, checkpoint, kwargs), reason)
        return stock.from_pretrained(source, *model_args, **kwargs | {"config": config})

    @classmethod
    def _from_config(cls, config: PreTrainedConfig, **kwargs: Any) -> Any:
        """What the Auto classes' `from_config` calls."""
        untouched = copy.deepcopy(config)
        try:
            return super()._from_config(config, **kwargs)
        except Unsupported as reason:
            stock, config = stock_class_for(cls, untouched, reason)
        return stock._from_config(config, **kwargs)

    @classmethod
    def without_weights(cls, config: Any, dtype: torch.dtype) -> Any:
        with torch.device("meta"):
            return super()._from_config(copy.deepcopy(config), dtype=dtype)

    @classmethod
    def footprint(cls, config: Any, dtype: torch.dtype, packing: PackingConfig | None) -> Footprint:
        model = cls.without_weights(config, dtype)
        if packing is not None:
            model.make_room_for_packed(packing)
        return Footprint.of(model)

    def make_room_for_packed(self, settings: PackingConfig) -> None:
        make_room_for_packed(self, settings, self.dtype)

    @staticmethod
    def _load_pretrained_model(
        model: Any,
        state_dict: dict[str, Any] | None,
        checkpoint_files: list[str] | None,
        load_config: Any,
        expected_keys: list[str] | None = None,
    ) -> Any:
        """Hand transformers' loader the parameters under our names, each assembled when it is asked for."""
        load = PreTrainedModel._load_pretrained_model
        placement, foreign = (expected_keys is None and _settled.get()) or Settled()
        tensors = foreign or state_dict or open_tensors(checkpoint_files or (), load_config.weights_only)
        tensors = with_current_names(model.model, tensors)
        if expected_keys is not None:  # an adapter
            if adapt_towers_for(model, model._adapter_being_loaded, tensors):
                expected_keys = [name for name, _ in model.named_parameters() if model._adapter_being_loaded in name]
            # transformers' own renamings miss DoRA's magnitudes.
            magnitudes = WeightRenaming(r"(lora_magnitude_vector\.[^.]+)$", r"\1.weight")
            load_config = dataclasses.replace(load_config, weight_mapping=[*load_config.weight_mapping, magnitudes])
            report, index = load(model, tensors, None, load_config, expected_keys)
            refuse_unplaced(report.unexpected_keys)
            return report, index

        key_mapping = [it for it in load_config.weight_mapping or () if isinstance(it, WeightRenaming)]
        tensors = {rename_source_key(name, key_mapping, [])[0]: tensor for name, tensor in tensors.items()}
        model._carried = {name: tensors.pop(name)[...] for name in list(tensors) if model.is_carried(name)}
        quantizer, parameters, tied = load_config.hf_quantizer, model.state_dict(), model.all_tied_weights_keys
        is_stored_packed = quantizer is not None and quantizer.pre_quantized and foreign is None
        wholes = parameters | {name: Packed(parameters[name], it) for name, it in packings_of(model).items()}
        wholes |= {name: shard.whole for name, shard in model._shards.items()}
        to_pack = {name: it.packing for name, it in wholes.items() if isinstance(it, Packed) and not is_stored_packed}
        as_stored = {
            name: torch.empty(it.shape, dtype=it.dtype, device="meta") if name in to_pack else stored(it)
            for name, it in wholes.items()
        }
        layouts = model._layouts_to_read(is_stored_packed)
        if foreign is not None:
            layouts = {with_experts_as_stored(layout, tensors): index for layout, index in layouts.items()}
        fit = best_fit(list(layouts), as_stored, tied, tensors)
        is_cut = bool(fit.later) and was_changed_in_depth(model.config)
        fit.raise_for_faults(load_config.pretrained_model_name_or_path, load_config.ignore_mismatched_sizes, is_cut)
        if fit.misshapen:
            warnings.warn(f"These tensors do not fit, and start at random: {', '.join(fit.misshapen)}", stacklevel=2)
        model._layout_read = layouts[fit.layout]
        model._tied_copies_read = frozenset(tied.keys() & fit.readable)

        device_map = load_config.device_map or {"": "cpu"}
        on_host = offloaded_names(model) if placement is not None else []
        places = expand_device_map(device_map, fit.readable) | dict.fromkeys(on_host, "cpu")
        check_fit(parameters, places)

        assembled: dict[str, Any] = {name: tensors[name] for name in fit.foreign + fit.later}  # to be reported
        for name, place in places.items():
            if (
                name in to_pack
                and place in ("cpu", "disk")
                and torch.cuda.is_available()
                and len(set(places.values())) > 1
            ):
                place = 0 if placement is None else placement.gpu  # packing is far faster there
            device = "cpu" if place == "disk" else place
            parts = name, as_stored[name], device, fit.layout, tensors
            is_repacked = foreign is not None and name in to_pack
            lazy = RepackedParameter(*parts, to_pack[name]) if is_repacked else LazyParameter(*parts, to_pack.get(name))
            assembled[name] = LazyShard(lazy, model._shards[name]) if name in model._shards else lazy
        changes: dict[str, Any] = {"device_map": device_map | dict.fromkeys(on_host, "cpu")} if on_host else {}
        report, on_disk = load(model, assembled, None, dataclasses.replace(load_config, weight_mapping=[], **changes))
        if on_disk:  # transformers adds the tied names only to an index of the checkpoint's own files
            on_disk = {name: on_disk[source] for name, source in tied.items() if source in on_disk} | on_disk
        if placement is not None:
            offload_experts(model, placement.slots, torch.device("cuda", placement.gpu))
        return report, on_disk

    def load_adapter(
        self, peft_model_id: str | None = None, adapter_name: str | None = None, *args: Any, **kwargs: Any
    ) -> Any:
        """See `transformers.PreTrainedModel.load_adapter`."""
        self._adapter_being_loaded = adapter_name or "default"  # which its loader is not told
        with forgetting_a_refused_adapter(self):
            return super().load_adapter(peft_model_id, adapter_name, *args, **kwargs)

    def add_adapter(self, adapter_config: Any, adapter_name: str | None = None) -> None:
        """See `transformers.PreTrainedModel.add_adapter`."""
        with forgetting_a_refused_adapter(self):
            super().add_adapter(adapter_config, adapter_name)

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        """Also takes what `save_pretrained` wrote, whole or a shard at a time, as `Trainer` passes it to resume."""
        parameters, given = self.state_dict(), with_current_names(self.model, state_dict)
        given = {name: tensor for name, tensor in given.items() if not self.is_carried(name)}
        if not assign and given.keys() - parameters.keys():
            read, layouts = set(), [self.layouts[self._layout_read], *self.layouts]
            layout = max(
                layouts, key=lambda it: sum(view.name in given for item in parameters.items() for view in it(*item))
            )
            for name, parameter in parameters.items():
                views = [view for view in layout(name, parameter) if view.name in state_dict]
                for view in views:
                    if state_dict[view.name].shape != view.shape:
                        raise ValueError(f"{view.name} is {state_dict[view.name].shape}, not {view.shape}.")
                    view.fill(state_dict[view.name])
                    read.add(view.name)
                if views:
                    given[name] = parameter
            given = {name: value for name, value in given.items() if name in parameters or name not in read}
        return super().load_state_dict(given, strict, assign)

    def _fetched(self, name: str, tensors: Mapping[str, Tensor]) -> Tensor:
        if not tensors[name].is_meta:
            return tensors[name]
        if name not in self._tied_copies_read:  # a tied head is offloaded under its embedding's name
            name = self.all_tied_weights_keys.get(name, name)
        return load_offloaded_parameter(self, name)

    def _head_has_come_apart(self, tensors: Mapping[str, Tensor]) -> bool:
        """From the embedding that it was tied to, as when a trained copy takes its place. Only the values can tell."""
        for head, source in (self.get_expanded_tied_weights_keys() | self.all_tied_weights_keys).items():
            if head in tensors and source in tensors:
                weight = self._fetched(head, tensors)
                if not torch.equal(weight, self._fetched(source, tensors).to(weight.device)):
                    return True
        return False

    def _config_to_save(self, is_packed: bool, untie: bool) -> PreTrainedConfig:
        self.config.dtype = self.dtype
        name = type(self).__name__.removeprefix("FSDP")
        if self.config.architectures == [name.replace("ForConditionalGeneration", "Model")]:  # the base model's
            self.config.architectures = None
            vars(self.config).get("_as_read", {}).pop("architectures", None)
        self.config.architectures = self.config.architectures or [name]
        config = copy.deepcopy(self.config)
        if not is_packed:
            vars(config).pop("quantization_config", None)
        for part in (config, config.text_config) if untie else ():  # other runtimes go by either
            if getattr(part, "tie_word_embeddings", False):
                part.tie_word_embeddings = False
        return config

    def _write_checkpoint(
        self,
        change: Replacement,
        tensors: Mapping[str, Tensor],
        max_shard_size: int | str,
        variant: str | None,
        as_read: bool,
    ) -> None:
        packings = packings_of(self)
        # Once an adapter has been merged into some quantised weights, all are saved as floats.
        is_packed = bool(packings) and all(self.get_parameter(name).dtype == torch.uint8 for name in packings)
        untie = self._head_has_come_apart(tensors)
        ties = {} if untie else self.get_expanded_tied_weights_keys()
        copies = {head for head, source in ties.items() if source in tensors} - self._tied_copies_read

        def parameters() -> Iterator[tuple[str, Tensor]]:
            for name in tensors:
                if name not in copies:
                    tensor = self._fetched(name, tensors)
                    unpacks = not is_packed and name in packings and tensor.dtype == torch.uint8
                    yield name, unpack(Packed(tensor, packings[name])) if unpacks else tensor

        write_config(change, self._config_to_save(is_packed, untie))
        if self.can_generate():
            self.generation_config.save_pretrained(change.staging)
        layout = self.layouts[self._layout_read if as_read and not is_packed else -1]
        carried = stored_tensors(self._carried.items(), self.transformers_layout)
        write_shards(change, chain(stored_tensors(parameters(), layout), carried), max_shard_size, variant)

    def save_pretrained(
        self,
        save_directory: str | os.PathLike,
        is_main_process: bool = True,
        state_dict: dict[str, Tensor] | None = None,
        push_to_hub: bool = False,
        max_shard_size: int | str = "5GB",
        variant: str | None = None,
        *,
        save_original_format: bool = True,
        bundle_code: bool = False,
        **kwargs: Any,
    ) -> None:
        """Write the names, shapes and config form that were read.

        After a failure, the folder holds the checkpoint that it held before, or this one.
        `bundle_code` adds keenvl's source, which `trust_remote_code=True` then runs where keenvl is not installed.
        """
        is_adapter = self._hf_peft_config_loaded  # only the adapter is saved then
        if is_adapter and bundle_code:
            raise ValueError("An adapter cannot be a bundle: merge it into the model, or bundle its base model.")
        for_adapter = (is_main_process, state_dict, False, max_shard_size, variant)
        if not self.should_save_on_this_rank(is_main_process):
            if is_adapter:  # transformers gathers it from every rank
                super().save_pretrained(save_directory, *for_adapter, **kwargs)
            return

        with replacing(save_directory) as change:
            if is_adapter:
                super().save_pretrained(change.staging, *for_adapter, **kwargs)
            else:
                tensors = self.state_dict() if state_dict is None else state_dict
                self._write_checkpoint(change, tensors, max_shard_size, variant, save_original_format)
                add_code(change, asked=bundle_code)
        if push_to_hub:
            change.push_to_hub(kwargs)
