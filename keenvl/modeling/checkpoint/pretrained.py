"""`from_pretrained` and `save_pretrained` in the checkpoint's own layout."""

import dataclasses
import os
import shutil
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar

import torch
from huggingface_hub import HfApi
from torch import Tensor
from transformers import PreTrainedModel
from transformers.integrations.accelerate import get_device, load_offloaded_parameter

from keenvl.bundling import bundle_after_saving
from keenvl.modeling.checkpoint.layout import Layout
from keenvl.modeling.checkpoint.reading import LazyParameter, best_fit, open_tensors
from keenvl.modeling.checkpoint.writing import staged, stored_tensors, write_shards


def _runs_on_a_cpu_without_bf16(device_map: Any) -> bool:
    if device_map in (None, "auto", "balanced", "sequential"):
        on_cpu = torch.get_default_device().type == "cpu" and not torch.accelerator.is_available()
    else:
        places = device_map.values() if isinstance(device_map, dict) else [device_map]
        on_cpu = all(str(place) in ("cpu", "disk") for place in places)
    return on_cpu and not any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


class StoredAsPublished(PreTrainedModel):
    # The names of the methods that are this family's layouts: the published one first, and last the one in which
    # transformers' class holds the parameters, which is what `save_original_format=False` writes.
    layout_names: ClassVar[tuple[str, ...]] = ("published_layout",)
    _layout_read = 0
    _tied_copies_read: frozenset[str] = frozenset()

    @property
    def layouts(self) -> list[Layout]:
        return [getattr(self, name) for name in self.layout_names]

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *model_args: Any, **kwargs: Any) -> Any:
        """As transformers' method, but a tensor that is missing or does not fit is an error.

        Without a `dtype`, a CPU that lacks bf16 instructions gets float32, which is several times faster there.
        """
        unnamed = all(kwargs.get(name) in (None, "auto") for name in ("dtype", "torch_dtype"))
        if unnamed and _runs_on_a_cpu_without_bf16(kwargs.get("device_map")):
            kwargs["dtype"] = torch.float32
        return super().from_pretrained(pretrained_model_name_or_path, *model_args, **kwargs)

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
        if expected_keys is not None:  # an adapter
            return load(model, state_dict, checkpoint_files, load_config, expected_keys)
        if load_config.hf_quantizer is not None:
            raise ValueError(
                "keenvl does not load quantised models. Call keenvl.unregister() to use transformers' own classes."
            )

        tensors = state_dict or open_tensors(checkpoint_files or (), load_config.weights_only)
        parameters, tied = model.state_dict(), set(model.all_tied_weights_keys)
        fit = best_fit(model.layouts, parameters, tied, tensors)
        fit.raise_for_faults(load_config.pretrained_model_name_or_path, load_config.ignore_mismatched_sizes)
        if fit.misshapen:
            warnings.warn(f"These tensors do not fit, and start at random: {', '.join(fit.misshapen)}", stacklevel=2)
        model._layout_read = model.layouts.index(fit.layout)
        model._tied_copies_read = frozenset(tied.intersection(fit.readable))

        device_map = load_config.device_map or {"": "cpu"}
        assembled: dict[str, Any] = {name: tensors[name] for name in fit.foreign}  # for transformers to report
        for name in fit.readable:
            device = get_device(device_map, name, valid_torch_device=True)
            assembled[name] = LazyParameter(name, parameters[name], device, fit.layout, tensors)
        return load(model, assembled, None, dataclasses.replace(load_config, weight_mapping=[]))

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        """Also takes what `save_pretrained` wrote, whole or a shard at a time, as `Trainer` passes it to resume."""
        parameters, given = self.state_dict(), dict(state_dict)
        if not assign and given.keys() - parameters.keys():
            read = set()
            for name, parameter in parameters.items():
                views = [view for view in self.layouts[self._layout_read](name, parameter) if view.name in state_dict]
                for stored in views:
                    if state_dict[stored.name].shape != stored.shape:
                        raise ValueError(f"{stored.name} is {state_dict[stored.name].shape}, not {stored.shape}.")
                    stored.fill(state_dict[stored.name])
                    read.add(stored.name)
                if views:
                    given[name] = parameter
            given = {name: value for name, value in given.items() if name in parameters or name not in read}
        return super().load_state_dict(given, strict, assign)

    def _parameters_to_save(self, state_dict: Mapping[str, Tensor] | None) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in (self.state_dict() if state_dict is None else state_dict).items():
            if name not in self.all_tied_weights_keys or name in self._tied_copies_read:
                yield name, load_offloaded_parameter(self, name) if tensor.is_meta else tensor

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
        """Write the names, shapes and config form that were read. A failure leaves an earlier checkpoint as it was.

        `bundle_code` adds keenvl's source, which `trust_remote_code=True` then runs where keenvl is not installed.
        """
        if self._hf_peft_config_loaded:  # only the adapter is saved
            super().save_pretrained(
                save_directory, is_main_process, state_dict, push_to_hub, max_shard_size, variant, **kwargs
            )
            return
        if not self.should_save_on_this_rank(is_main_process):
            return

        target = Path(save_directory)
        before = {file: file.stat().st_mtime_ns for file in target.glob("*")}
        layout = self.layouts[self._layout_read if save_original_format else -1]
        with staged(target, variant) as staging:
            # Code that `auto_map` names and that is already in place must count as present.
            for code in target.glob("*.py"):
                shutil.copy2(code, staging)
            self.config.dtype = self.dtype
            self.config.architectures = self.config.architectures or [type(self).__name__.removeprefix("FSDP")]
            self.config.save_pretrained(staging)
            self.generation_config.save_pretrained(staging)
            write_shards(staging, stored_tensors(self._parameters_to_save(state_dict), layout), max_shard_size, variant)
        bundle_after_saving(target, asked=bundle_code)
        if push_to_hub:
            hub = HfApi(token=kwargs.get("token"))
            name = hub.create_repo(kwargs.get("repo_id", target.name), private=kwargs.get("private"), exist_ok=True)
            options = {key: kwargs[key] for key in ("commit_message", "create_pr") if key in kwargs}
            written = [file.name for file in target.iterdir() if file.stat().st_mtime_ns != before.get(file)]
            hub.upload_folder(repo_id=name.repo_id, folder_path=target, allow_patterns=written, **options)
