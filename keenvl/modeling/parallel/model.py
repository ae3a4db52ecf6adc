"""`from_pretrained(..., distributed_config=DistributedConfig(tp_size=N))`, and how such a model behaves."""

import functools
from collections.abc import Callable
from typing import Any, Self, TypeVar, cast

import torch
from transformers import GenerationConfig
from transformers.distributed import DistributedConfig

from keenvl.engine.peers import NO_TRAINING, Peers
from keenvl.engine.pulse import with_pulse
from keenvl.engine.runner import Runner
from keenvl.kernels.packing import stored
from keenvl.modeling.checkpoint.pretrained import StoredAsPublished
from keenvl.modeling.generating import Generating
from keenvl.modeling.head_start import is_wrapped
from keenvl.modeling.layers.weights import Adaptable
from keenvl.modeling.parallel.limits import NO_ADAPTERS, NO_NEW_WEIGHTS, NO_SAVING
from keenvl.modeling.parallel.plan import split
from keenvl.modeling.parallel.together import drawing_alike

Method = TypeVar("Method", bound=Callable[..., Any])


def _only_when_whole(method: Method, refusal: str) -> Method:
    @functools.wraps(method)
    def checked(self: "Splittable", *args: Any, **kwargs: Any) -> Any:
        if self.model.peers is not None:
            raise ValueError(refusal)
        return method(self, *args, **kwargs)

    return cast(Method, checked)


class Splittable(Generating, StoredAsPublished):
    # Loading. The second method is a hook of transformers' `from_pretrained`.

    @classmethod
    @functools.wraps(StoredAsPublished.from_pretrained, assigned=("__doc__",))
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *model_args: Any, **kwargs: Any) -> Any:
        loaded = super().from_pretrained(pretrained_model_name_or_path, *model_args, **kwargs)
        model = loaded[0] if isinstance(loaded, tuple) else loaded
        if isinstance(model, cls) and model.model.peers is not None:
            model.requires_grad_(False)
        return loaded

    @classmethod
    def maybe_distribute_model(cls, model: Any, distributed_config: DistributedConfig, mesh_manager: Any) -> Any:
        """In place of transformers' DTensors, which no kernel can read and no quantised matrix can be."""
        if mesh_manager is None:
            return model
        mesh = model._device_mesh = mesh_manager.get_mesh(("pp", "fsdp", "tp"))
        model._tp_size, model._is_distributed_loading_by_transformers = distributed_config.tp_size, True
        peers = Peers.meet(torch.empty(0, device=mesh.device_type).device)  # transformers has just made it current
        model._shards = split(model, peers, distributed_config.tp_plan != {}, distributed_config.ep_size > 1)
        for module in model.modules():
            if isinstance(module, Adaptable):
                module.adapter_refusal = NO_ADAPTERS
        return model

    def num_parameters(self, only_trainable: bool = False, exclude_embeddings: bool = False) -> int:
        """See `transformers.PreTrainedModel.num_parameters`. A split model counts the other ranks' parts too."""
        count = super().num_parameters(only_trainable, exclude_embeddings)
        for name, weight in self.named_parameters():
            is_left_out = exclude_embeddings and weight is self.get_input_embeddings().weight
            if name in self._shards and (weight.requires_grad or not only_trainable) and not is_left_out:
                count += stored(self._shards[name].whole).numel() - weight.numel()
        return count

    # Generating

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """See `transformers.GenerationMixin.generate`."""
        if (peers := self.model.peers) is None:
            return super().generate(*args, **kwargs)
        with with_pulse(peers), drawing_alike(peers):
            return super().generate(*args, **kwargs)

    def _runner(self, needs_forward: bool = False) -> Runner:
        runner = super()._runner()
        if self.model.peers is not None:
            runner.agree(self.model.peers, needs_forward or is_wrapped(self))
        return runner

    def _valid_auto_compile_criteria(self, model_kwargs: dict[str, Any], settings: GenerationConfig) -> bool:
        """A rank that noticed its end a step late would take back a token that the others keep."""
        return self.model.peers is None and super()._valid_auto_compile_criteria(model_kwargs, settings)

    def _has_unfinished_sequences(self, this_peer_finished: bool, synced_gpus: bool, device: torch.device) -> bool:
        """All ranks stop when one does, as it may for `max_time` or a criterion of the caller's."""
        if self.model.peers is None:
            return super()._has_unfinished_sequences(this_peer_finished, synced_gpus, device)
        return not any(finished for (finished,) in self.model.peers.gather(int(this_peer_finished)))

    # Refusals

    add_adapter = _only_when_whole(StoredAsPublished.add_adapter, NO_ADAPTERS)
    load_adapter = _only_when_whole(StoredAsPublished.load_adapter, NO_ADAPTERS)
    load_state_dict = _only_when_whole(StoredAsPublished.load_state_dict, NO_NEW_WEIGHTS)
    resize_token_embeddings = _only_when_whole(Generating.resize_token_embeddings, NO_NEW_WEIGHTS)
    save_pretrained = _only_when_whole(StoredAsPublished.save_pretrained, NO_SAVING)

    def train(self, mode: bool = True) -> Self:
        if mode and self.model.peers is not None:
            raise ValueError(NO_TRAINING)
        return super().train(mode)

    def __setattr__(self, name: str, value: Any) -> None:
        """The decoder's layers refuse PEFT's wrappers themselves. This catches an adapter of any other part."""
        if (name == "peft_config" or hasattr(value, "get_base_layer")) and self.model.peers is not None:
            raise ValueError(NO_ADAPTERS)
        super().__setattr__(name, value)
