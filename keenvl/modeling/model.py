"""The model that users hold: a family's backbone and the head, behind transformers' interface."""

import functools
import inspect
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import transformers
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers import initialization as init
from transformers.cache_utils import Cache
from transformers.modeling_outputs import BaseModelOutputWithPooling, MultimodalMoeCausalLMOutputWithPast
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS, slice_logits_to_keep
from transformers.utils import can_return_tuple

from keenvl.configuration.as_read import recast
from keenvl.configuration.conventions import IGNORED
from keenvl.configuration.description import Unsupported
from keenvl.engine.graphs import Graphs
from keenvl.kernels.backends import ATTENTION_NAMES
from keenvl.modeling.adapters import check_adapter_fits, warn_if_experts_left_out
from keenvl.modeling.backbone import Backbone
from keenvl.modeling.checkpoint.fallback import require_own_quantisation
from keenvl.modeling.decoder import DecoderOutput
from keenvl.modeling.inputs.arguments import drop_unread
from keenvl.modeling.inputs.prompt import PromptLayout
from keenvl.modeling.layers.attention import Attention
from keenvl.modeling.layers.block import DecoderLayer
from keenvl.modeling.layers.delta import DeltaNet, HeldWeight
from keenvl.modeling.layers.experts import Experts, SparseMLP
from keenvl.modeling.layers.experts_backends import REPLACED_NAMES, TORCH_FUNCTIONS, backend_named, hub_may_load
from keenvl.modeling.layers.norm import RMSNorm
from keenvl.modeling.layers.router import CorrectionBias, NormedRouter, Router
from keenvl.modeling.losses import capped, next_token_loss, router_losses
from keenvl.modeling.parallel.limits import refuse_loss
from keenvl.modeling.parallel.model import Splittable
from keenvl.modeling.watch import note_hidden_write


@dataclass
class ModelOutput(MultimodalMoeCausalLMOutputWithPast):
    @property
    def image_hidden_states(self) -> Any:
        """transformers' older name."""
        return None if self.image_outputs is None else self.image_outputs.pooler_output


@dataclass
class _StepOutput(transformers.utils.ModelOutput):
    """For a pass of `generate`. Each field costs microseconds, so those that stay empty are plain attributes."""

    logits: Tensor | None = None
    cache: Cache | None = None
    loss = hidden_states = attentions = None


class VisionLanguageModel(Splittable):
    backbone_class: ClassVar[type[Backbone]]
    has_head: ClassVar[bool] = True  # only a base model's loader has none

    base_model_prefix = "model"
    input_modalities: tuple[str, ...] = ("image", "text")
    supports_gradient_checkpointing = True
    accepts_loss_kwargs = True
    _supports_sdpa = True
    _can_record_outputs = {"hidden_states": DecoderLayer, "attentions": Attention, "router_logits": Router}  # noqa: RUF012
    _no_split_modules: tuple[str, ...] = ("DecoderLayer", "TowerBlock")
    _skip_keys_device_placement = ("cache", "context", "prompt", "batch")

    def __init__(self, config: PreTrainedConfig) -> None:
        require_own_quantisation(config)
        if not hasattr(config, "describe_decoder"):  # transformers' own
            config = recast(config, self.config_class)
        super().__init__(config)
        self.model = self.backbone_class(config)
        if self.has_head:
            spec = self.model.decoder.spec
            self.lm_head = nn.Linear(spec.hidden, spec.vocabulary, bias=False)
            self._tied_weights_keys = {"lm_head.weight": f"model.{self.model.decoder_name}.embed_tokens.weight"}
            self._graphs = Graphs()
        self.loss_type = "ForCausalLM"
        self._adapter_checked = False
        self.register_load_state_dict_pre_hook(check_adapter_fits)
        self.register_load_state_dict_post_hook(note_hidden_write)
        self.set_attn_implementation({name: part._attn_implementation for name, part in self._configs.items()})
        self.set_experts_implementation(config.text_config._experts_implementation)
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        if hasattr(module, "packings"):  # quantised weights only ever come from a checkpoint
            return
        if isinstance(module, Router | Experts):
            for weight in module.parameters(recurse=False):
                init.normal_(weight, std=self.config.text_config.initializer_range)
        elif isinstance(module, CorrectionBias):
            init.zeros_(module.e_score_correction_bias)
        elif isinstance(module, DeltaNet):
            init.ones_(module.dt_bias)
            init.copy_(module.A_log, torch.empty_like(module.A_log).uniform_(0.01, 16).log_())
        elif isinstance(module, HeldWeight) and module.weight.ndim > 1:
            init.normal_(module.weight, std=self.config.text_config.initializer_range)
        elif isinstance(module, RMSNorm):
            init.constant_(module.weight, 1 - module.offset)
        elif isinstance(module, NormedRouter | DecoderLayer | HeldWeight):  # whose own tensors are all scales
            for scale in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
                init.ones_(scale)
        else:
            super()._init_weights(module)

    # Back ends

    @property
    def _configs(self) -> dict[str, PreTrainedConfig]:
        return {"": self.config, "text_config": self.config.text_config, "vision_config": self.config.vision_config}

    @classmethod
    def _can_set_experts_implementation(cls) -> bool:
        """transformers would look for its own decorator in the class's source."""
        return True

    def _check_and_adjust_attn_implementation(self, name: str | None, *args: Any, **kwargs: Any) -> str:
        name = name and name.removeprefix("paged|")
        if name is not None and ("flash" in name or name == "flex_attention"):
            warnings.warn(f"keenvl runs its own flash attention in place of {name!r}.", stacklevel=2)
            return "auto"
        if name is not None and name not in ATTENTION_NAMES and (name in ALL_ATTENTION_FUNCTIONS or "/" in name):
            raise Unsupported(f"keenvl's layers do not call attention functions such as {name!r}.")
        if name is not None and name not in ATTENTION_NAMES:
            choices = ", ".join(map(repr, ATTENTION_NAMES))
            raise ValueError(f'Specified `attn_implementation="{name}"` is not supported: it must be one of {choices}.')
        return name or "auto"

    def _check_and_adjust_experts_implementation(self, name: str | None) -> str:
        backend_named(name)
        return name or "auto"

    def set_attn_implementation(self, attn_implementation: str | dict | None, *args: Any, **kwargs: Any) -> None:
        """A dict chooses by sub-config. The decoder's choice holds for the towers too, unless theirs is PyTorch."""
        given = attn_implementation
        given = given if isinstance(given, dict) else dict.fromkeys(self._configs, given)
        checked = {name: self._check_and_adjust_attn_implementation(name) for name in set(given.values())}
        for part, config in self._configs.items():
            if part in given:
                config._attn_implementation_internal = checked[given[part]]
        self.model.backends.attention = ATTENTION_NAMES[self.config.text_config._attn_implementation]

    def set_experts_implementation(self, experts_implementation: str | dict[str, str | None] | None) -> None:
        name, backends = experts_implementation, self.model.backends
        if isinstance(name, dict):  # by sub-config
            name = name.get("text_config", name.get("", self.config._experts_implementation))
        self.config._experts_implementation = self._check_and_adjust_experts_implementation(name)
        has_experts = self.model.decoder.spec.has_experts
        backends.experts = backend_named(name) if has_experts else "auto"
        backends.experts_without_triton = name if name in TORCH_FUNCTIONS else None
        if has_experts and name in REPLACED_NAMES and (name not in TORCH_FUNCTIONS or torch.cuda.is_available()):
            warnings.warn(f"keenvl runs its own grouped experts in place of {name!r}.", stacklevel=1)

    def set_use_kernels(self, use_kernels: bool, kernel_config: Any = None, *args: Any, **kwargs: Any) -> None:
        """Whether experts may run on a hub kernel. The hub is not asked until one is needed, so loading never waits."""
        if kernel_config is not None:
            raise Unsupported("keenvl's layers take no kernel_config; its own choice is experts_implementation.")
        could_gain = self.model.decoder.spec.has_experts and not self.model.backends.offloads_experts
        self.model.backends.use_hub = bool(use_kernels) and could_gain and hub_may_load()

    def backends_used(self) -> dict[str, list[str]]:
        """The back ends that have run so far, for "attention", "experts" and "decoding"."""
        return {operation: sorted(names) for operation, names in self.model.backends.used.items()}

    # Parts

    def get_decoder(self) -> nn.Module:
        return self.model.decoder

    def get_input_embeddings(self) -> nn.Module:
        return self.model.get_input_embeddings()

    def set_input_embeddings(self, value: nn.Embedding) -> None:
        self.model.decoder.embed_tokens = value

    def get_image_features(self, *args: Any, **kwargs: Any) -> BaseModelOutputWithPooling:
        return self.model.get_image_features(*args, **kwargs)

    @torch.compiler.disable  # prompts are laid out on the host, and the kernels are fused already
    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        pixel_values: Tensor | None = None,
        pixel_values_videos: Tensor | None = None,
        image_grid_thw: Tensor | None = None,
        video_grid_thw: Tensor | None = None,
        image_sizes: Tensor | None = None,
        pixel_attention_mask: Tensor | None = None,
        mm_token_type_ids: Tensor | None = None,
        moe_mm_token_type_ids: Tensor | None = None,
        logits_to_keep: int | Tensor = 0,
        mm_encoder_outputs: Any = None,
        prompt: PromptLayout | None = None,
        output_attentions: bool | None = None,
        **kwargs: Any,
    ) -> ModelOutput:
        """Takes what transformers' class for the family takes. Token types and positions may be left out.

        `prompt` is `generate`'s own argument.
        """
        if labels is not None and self.model.peers is not None:
            refuse_loss()
        if prompt is not None and input_ids is not None and cache is not None:
            if prompt.session is not None and prompt.session.can_run(input_ids, cache, logits_to_keep):
                if prompt.encode_from is not None:
                    drop_unread(kwargs)
                    self.model.encode_prompt(prompt, prompt.encode_from)
                logits = prompt.session.run(prompt, input_ids, cache, logits_to_keep)
                return _StepOutput(logits, cache)
            if cache.get_seq_length() >= prompt.end_column:
                self.model.backends.record("decoding", "eager")

        out = self.model(
            input_ids=input_ids,
            attention_mask=attention_mask,
            position_ids=position_ids,
            cache=cache,
            inputs_embeds=inputs_embeds,
            use_cache=use_cache,
            pixel_values=pixel_values,
            pixel_values_videos=pixel_values_videos,
            image_grid_thw=image_grid_thw,
            video_grid_thw=video_grid_thw,
            image_sizes=image_sizes,
            pixel_attention_mask=pixel_attention_mask,
            mm_token_type_ids=mm_token_type_ids,
            moe_mm_token_type_ids=moe_mm_token_type_ids,
            mm_encoder_outputs=mm_encoder_outputs,
            prompt=prompt,
            output_attentions=output_attentions,
            return_dict=True,
            **kwargs,
        )
        logits = capped(
            self.lm_head(slice_logits_to_keep(out.last_hidden_state, logits_to_keep)), self.model.decoder.spec
        )

        loss = aux_loss = None
        if labels is not None or kwargs.get("shift_labels") is not None:
            counting = kwargs.get("num_items_in_batch"), kwargs.get("ignore_index", IGNORED)
            loss, share = next_token_loss(logits, labels, kwargs.get("shift_labels"), *counting)
            if hasattr(self, "_loss_function"):  # the user has set `loss_function`
                loss = self.loss_function(logits=logits, labels=labels, vocab_size=logits.shape[-1], **kwargs)
            if self.training and not self._adapter_checked:
                self._adapter_checked = True
                warn_if_experts_left_out(self.model.decoder)
        if out.router_logits is not None and self.model.decoder.spec.sparse_layers:
            aux_loss, weighted = self._router_losses(out, attention_mask)
            if loss is not None:
                loss = loss + share * weighted.to(loss.device)
        passed_on = {name: value for name, value in out.items() if name not in ("last_hidden_state", "visual_tokens")}
        return ModelOutput(loss=loss, aux_loss=aux_loss, logits=logits, **passed_on)

    forward.__signature__ = inspect.signature(forward)  # `generate` asks for it five times before its first token

    def _router_losses(self, out: DecoderOutput, attention_mask: Tensor | None) -> tuple[Tensor, Tensor]:
        """The balance loss, and the weighted sum of all three."""
        text, device = self.config.text_config, out.router_logits[0].device
        weights = {name: getattr(text, f"router_{name}_loss_coef", 0.0) for name in ("aux", "z", "orthogonality")}
        real = torch.ones(out.last_hidden_state.shape[:2], dtype=torch.bool, device=device)
        if attention_mask is not None and attention_mask.ndim == 2:
            real = attention_mask[:, -real.shape[1] :].to(real)
        visual = torch.zeros_like(real) if out.visual_tokens is None else out.visual_tokens.view_as(real).to(device)
        sparse = [layer.mlp for layer in self.model.decoder.layers if isinstance(layer.mlp, SparseMLP)]
        routers = [[group.gate.weight for group in mlp.groups] for mlp in sparse] if weights["orthogonality"] else []
        members = [(real & ~visual).flatten(), (real & visual).flatten()][: len(sparse[0].groups)]
        losses = router_losses(out.router_logits, members, text.num_experts_per_tok, routers)
        weighted = [weight * loss for weight, loss in zip(weights.values(), losses, strict=True)]
        return losses.balance, torch.stack(weighted).sum()


def forward_taking(*names: str) -> Callable[..., ModelOutput]:
    """`forward` for a family with more arguments. `generate` and `Trainer` pass only those that its signature names."""

    @functools.wraps(VisionLanguageModel.forward)
    def forward(*args: Any, **kwargs: Any) -> ModelOutput:
        return VisionLanguageModel.forward(*args, **kwargs)

    *named, rest = (signature := inspect.signature(forward)).parameters.values()
    added = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None) for name in names]
    vars(forward)["__signature__"] = signature.replace(parameters=[*named, *added, rest])
    return forward
