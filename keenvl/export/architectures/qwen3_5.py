"""Qwen3.5 and Qwen3.6, dense and MoE. The `mtp.*` tensors are left out."""

import functools
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from keenvl.modeling.families import qwen3_5 as own

from ..checkpoint import Checkpoint
from ..declaration import Architecture, Metadata, Names, Plan, Precision, To, require, require_settings
from ..lazy import concatenate, stack
from .decoder import DECODER, FULL, attention_shape, layers, mlp, rope_metadata, split_experts, text_model
from .qwen3_vl import QWEN3_VL, tower


def _norm(name: str) -> To:
    return To(name, rows=lambda weight: weight + 1)


def _delta_net(config: Any) -> Names:
    """transformers gives a key head's value heads side by side. llama.cpp takes one of each key head's in turn."""
    key_heads, value_heads = config.linear_num_key_heads, config.linear_num_value_heads

    def in_turns(tensor: Tensor, axis: int = 0) -> Tensor:
        heads = tensor.unflatten(axis, (key_heads, value_heads // key_heads, -1))
        return heads.transpose(axis, axis + 1).flatten(axis, axis + 2)

    def values_in_turns(channels: Tensor) -> Tensor:
        first = 2 * key_heads * config.linear_key_head_dim
        return torch.cat([channels[:first], in_turns(channels[first:])])

    names: Names = {
        "in_proj_qkv.weight": To("attn_qkv.weight", whole=values_in_turns),
        "in_proj_z.weight": To("attn_gate.weight", whole=in_turns),
        "in_proj_a.weight": To("ssm_alpha.weight", Precision.UNQUANTIZED, whole=in_turns),
        "in_proj_b.weight": To("ssm_beta.weight", Precision.UNQUANTIZED, whole=in_turns),
        "conv1d.weight": To("ssm_conv1d.weight", Precision.FLOAT32, whole=lambda taps: values_in_turns(taps[:, 0])),
        "dt_bias": To("ssm_dt.bias", whole=in_turns),
        "A_log": To("ssm_a", whole=lambda logs: -in_turns(logs).exp()),
        "norm": "ssm_norm",
        "out_proj.weight": To("ssm_out.weight", rows=functools.partial(in_turns, axis=1)),
    }
    return {f"linear_attn.{name}": to for name, to in names.items()}


_NORMS: Names = {
    "input_layernorm": _norm("attn_norm"),
    "post_attention_layernorm": _norm("post_attention_norm"),
    "self_attn.q_norm": _norm("attn_q_norm"),
    "self_attn.k_norm": _norm("attn_k_norm"),
}
_EXPERTS: Names = {
    "mlp.gate": To("ffn_gate_inp", Precision.FLOAT32),
    "mlp.shared_expert_gate": To("ffn_gate_inp_shexp", whole=lambda row: row[0]),
    **mlp("mlp.shared_expert", "_shexp"),
    **split_experts("mlp.experts"),
}


def _text(checkpoint: Checkpoint, architecture: str, more: Metadata) -> Plan:
    config = checkpoint.text_config
    require_settings(config, hidden_act="silu", linear_value_head_dim=config.linear_key_head_dim)
    kinds, rope = list(config.layer_types), dict(config.rope_parameters)
    interval = kinds.index(FULL) + 1 if FULL in kinds else len(kinds) + 1
    require("layer_types", kinds, ["linear_attention" if (at + 1) % interval else FULL for at in range(len(kinds))])
    turned = int(config.head_dim * rope.pop("partial_rotary_factor", 1))
    metadata = attention_shape(config.head_dim, config.num_key_value_heads) | rope_metadata(rope, "yarn") | more
    metadata |= {
        "rope.dimension_count": turned,
        "rope.dimension_sections": [*rope.get("mrope_section", (11, 11, 10)), 0],
        "full_attention_interval": interval,
        "ssm.conv_kernel": config.linear_conv_kernel_dim,
        "ssm.state_size": config.linear_key_head_dim,
        "ssm.group_count": config.linear_num_key_heads,
        "ssm.time_step_rank": config.linear_num_value_heads,
        "ssm.inner_size": config.linear_num_value_heads * config.linear_value_head_dim,
    }
    names = {**DECODER, "norm": _norm("output_norm"), **layers({**_NORMS, **_EXPERTS, **_delta_net(config)})}
    return text_model(checkpoint, architecture, names, metadata)


def _moe(checkpoint: Checkpoint) -> Plan:
    config = checkpoint.text_config
    experts = {
        "expert_count": config.num_experts,
        "expert_used_count": config.num_experts_per_tok,
        "expert_feed_forward_length": config.moe_intermediate_size,
        "expert_shared_feed_forward_length": config.shared_expert_intermediate_size,
    }
    return _text(checkpoint, "qwen35moe", experts)


def _stack_experts(checkpoint: Checkpoint) -> None:
    """They are published in stacks, and transformers saves them one by one."""
    weights, count = checkpoint.weights, checkpoint.text_config.num_experts
    for name in checkpoint.expected.keys() - weights.keys():
        prefix, _, kind = name.rpartition(".")
        parts = ("gate_proj", "up_proj") if kind == "gate_up_proj" else (kind,)
        experts = [[f"{prefix}.{expert}.{part}.weight" for part in parts] for expert in range(count)]
        if all(part in weights for expert in experts for part in expert):
            weights[name] = stack([concatenate([weights.pop(part) for part in expert]) for expert in experts])


QWEN3_5: Architecture = replace(
    QWEN3_VL,
    model_class="Qwen3_5ForConditionalGeneration",
    text=lambda checkpoint: _text(checkpoint, "qwen35", {}),
    towers=lambda checkpoint: tower(checkpoint, taps=[]),
    unused=lambda config, name: name.startswith("mtp."),
    own_class=own.Qwen3_5ForConditionalGeneration,
)
QWEN3_5_MOE = replace(
    QWEN3_5,
    model_class="Qwen3_5MoeForConditionalGeneration",
    text=_moe,
    unpack=_stack_experts,
    own_class=own.Qwen3_5MoeForConditionalGeneration,
)
