"""Qwen3.5 and Qwen3.6, dense and MoE. The `mtp.*` tensors are left out."""

import re
from dataclasses import replace
from itertools import chain
from typing import Any

from keenvl.modeling.families import qwen3_5 as own

from ..checkpoint import Checkpoint
from ..declaration import Architecture, Metadata, Names, Plan, Precision, To, require, require_settings
from .decoder import (
    DECODER,
    FULL,
    attention_shape,
    layers,
    mlp,
    rope_metadata,
    split_experts,
    stack_experts,
    text_model,
)
from .qwen3_vl import QWEN3_VL, tower


def _norm(name: str) -> To:
    return To(name, rows=lambda weight: weight + 1)


def _delta_net(config: Any) -> Names:
    """transformers gives a key head's value heads side by side. llama.cpp takes one of each key head's in turn."""
    key_heads, value_heads = config.linear_num_key_heads, config.linear_num_value_heads
    size, each = config.linear_value_head_dim, value_heads // key_heads
    in_turns = [key * each + value for value in range(each) for key in range(key_heads)]

    def heads(rows: int, first: int = 0) -> list[range]:
        return [range(first + head * rows, first + (head + 1) * rows) for head in in_turns]

    before_values = 2 * key_heads * config.linear_key_head_dim
    channels, columns = [range(before_values), *heads(size, before_values)], list(chain(*heads(size)))
    names: Names = {
        "in_proj_qkv.weight": To("attn_qkv.weight", order=channels),
        "in_proj_z.weight": To("attn_gate.weight", order=heads(size)),
        "in_proj_a.weight": To("ssm_alpha.weight", Precision.UNQUANTIZED, order=heads(1)),
        "in_proj_b.weight": To("ssm_beta.weight", Precision.UNQUANTIZED, order=heads(1)),
        "conv1d.weight": To("ssm_conv1d.weight", Precision.FLOAT32, rows=lambda taps: taps[:, 0], order=channels),
        "dt_bias": To("ssm_dt.bias", order=heads(1)),
        "A_log": To("ssm_a", rows=lambda logs: -logs.exp(), order=heads(1)),
        "norm": "ssm_norm",
        "out_proj.weight": To("ssm_out.weight", rows=lambda weight: weight[:, columns]),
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


def _rope_sections(rope: dict[str, Any], pairs: int) -> list[int]:
    """Pairs take time, rows and columns in turn. Past a section's end, transformers takes time; llama.cpp does not."""
    sections = list(rope.get("mrope_section", (11, 11, 10)))
    if any(pair // 3 >= sections[pair % 3] for pair in range(pairs)):
        require("mrope_section", sections, [len(range(axis, pairs, 3)) for axis in range(3)])
    return [*sections, 0]


def _text(checkpoint: Checkpoint, architecture: str, more: Metadata) -> Plan:
    config = checkpoint.text_config
    require_settings(config, hidden_act="silu", linear_value_head_dim=config.linear_key_head_dim)
    kinds, rope = list(config.layer_types), dict(config.rope_parameters)
    interval = kinds.index(FULL) + 1 if FULL in kinds else len(kinds) + 1
    require("layer_types", kinds, ["linear_attention" if (at + 1) % interval else FULL for at in range(len(kinds))])
    if len(set(kinds)) == 1:
        checkpoint.notes.append("llama.cpp build 9222 aborts on a model that lacks recurrent or full-attention layers.")
    turned = int(config.head_dim * rope.pop("partial_rotary_factor", 1))
    metadata = attention_shape(config.head_dim, config.num_key_value_heads) | rope_metadata(rope, "yarn") | more
    metadata |= {
        "rope.dimension_count": turned,
        "rope.dimension_sections": _rope_sections(rope, turned // 2),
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
    listed = {name.partition(".experts.")[0] for name in checkpoint.weights if re.search(r"\.experts\.\d+\.", name)}
    for name, shape in checkpoint.expected.items():
        if name.endswith(".experts.down_proj") and (block := name.removesuffix(".experts.down_proj")) in listed:
            stacks = stack_experts(checkpoint, f"{block}.experts", shape)
            checkpoint.weights |= {f"{block}.experts.{kind}": it for kind, it in stacks.items()}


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
