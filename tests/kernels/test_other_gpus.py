"""Every kernel compiles in float16 for the cards with the least shared memory, and fits in it. This needs no GPU."""

import json
import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from keenvl.kernels.backends import triton_ops
from keenvl.kernels.byte_cache import slot_shape
from keenvl.kernels.operands import AttentionPlan, DrawParams, ExpertWeights, LowRank, Norm, PageTable, Rotation, Span
from keenvl.kernels.packing import Packed, Packing
from keenvl.kernels.recurrence import DeltaWeights, StateTable
from tests.support.packed import PACKINGS

triton = pytest.importorskip("triton")
ROOT = Path(__file__).parents[2]
CAPABILITY, SHARED_BYTES = 86, 99 * 1024  # an RTX 3090. Ada has the same limit, and an A100 a higher one


def blank(*shape, dtype=torch.float16):
    return torch.empty(shape, dtype=dtype)  # never read or written, so it takes no memory


def packed(name, *shape):
    packing = Packing(width=shape[-1], dtype=torch.float16, **PACKINGS[name])
    return Packed(blank(*packing.stored_shape(shape), dtype=torch.uint8), packing)


def launch_at_ernies_widths():
    from keenvl.kernels.fused import few_rows
    from keenvl.kernels.fused.joint import joint_product
    from keenvl.kernels.fused.packed import experts_product
    from keenvl.kernels.fused.training import DifferentiableOps

    ops, x, norm = triton_ops(), blank(2, 2560), Norm(blank(2560), 1e-5)
    integers, logits = blank(2, dtype=torch.int64), blank(2, 64, dtype=torch.float32)
    rotation, heads = Rotation(*blank(2, 2, 128, dtype=torch.float32), True), (blank(2, 20, 128), *blank(2, 2, 4, 128))
    experts = ExpertWeights(blank(64, 3072, 2560), blank(64, 2560, 1536))

    ops.activate(ops.rms_norm(x, norm), "silu", x)
    ops.add_and_layer_norm(x, x, norm, norm.weight)
    ops.router_logits(x.bfloat16(), blank(64, 2560, dtype=torch.float32))
    ops.router_logits(x, blank(64, 2560))
    ops.rotate(heads[0], rotation)
    few_rows._project(x.bfloat16(), blank(2, 64, 2560).bfloat16(), Norm(norm.weight.bfloat16(), 1e-5), gate="silu")
    joint_product(x, blank(2, 512, 2560))
    for width, causal in ((128, True), (80, False)):
        ops.attend(*blank(3, 1, 256, 16, width), AttentionPlan([Span(0, 0, 256)], causal))
    table = PageTable([blank(64, 2, 4, 128)], 64, [], None, *[integers] * 3, *[integers[None]] * 2)
    for has_drafts in (False, True):
        ops.attend_paged(heads[0], heads[1:], rotation, None, replace(table, has_drafts=has_drafts), 0)
    in_bytes = replace(table, stores=[blank(64, *slot_shape(4, 128), dtype=torch.int8)])
    ops.attend_paged(heads[0], heads[1:], rotation, None, in_bytes, 0)
    for width, group in ((256, 2), (512, 8)):  # Gemma 4's
        wide, norms = (blank(2, 2 * group, width), *blank(2, 2, 2, width)), [Norm(blank(width), 1e-6)] * 3
        turned = Rotation(*blank(2, 2, width, dtype=torch.float32), False)
        for has_drafts in (False, True):
            own = replace(table, stores=[blank(64, 2, 2, width)], has_drafts=has_drafts)
            ops.attend_paged(wide[0], wide[1:], turned, norms, own, 0, 1024, 1.0, integers)
        ops.attend(*blank(3, 1, 256, 8, width), AttentionPlan([Span(0, 0, 256)], True))
    delta = DeltaWeights(blank(8192, 4), blank(32), blank(32), Norm(blank(128), 1e-6), 16, 128)  # Qwen3.5's
    for is_decoding in (False, True):
        states = StateTable([], None, integers, integers[None], is_decoding)
        ops.delta_rule([blank(2, width) for width in (8192, 4096, 32, 32)], delta, states, 0)
    ops.add_normed(x, [x, x], [norm] * 3, x)
    ops.project(x, [packed("nf4", 2560, 2560)], norm)
    ops.unpack(packed("nvfp4", 2560, 2560))
    ops.linear(x, packed("fp8", 2560, 2560))
    ops.feed_forward(x, norm, None, (experts, routing := ops.route(logits, None, 6, 0.0, None)))
    ops.experts(x, routing, experts)
    experts_product(x, packed("int8-ordered", 64, 3072, 2560), ops.sort_picks(routing.ids, 64), "silu")
    ops.assign_slots(routing.ids, integers, integers, integers)
    ops.copy_experts(experts.down, experts.down, integers, integers)
    scores = blank(2, 103424, dtype=torch.float32)
    ops.draw(scores, ops.exponential_noise([1, 2], scores), [DrawParams()] * 2)

    training, lora = DifferentiableOps(), LowRank(blank(64, 16, 1536).requires_grad_(), blank(64, 2560, 16), 1.0)
    routing = training.route(logits.requires_grad_(), None, 6, 0.0, None)
    training.experts(x.requires_grad_(), routing, experts._replace(down_lora=lora)).sum().backward()


def shared_bytes_by_kernel():
    from triton.backends.compiler import GPUTarget

    from keenvl.kernels.fused import launch

    card = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", CAPABILITY, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(card)
    launch._warmed.set(compiled := [])  # compile every tile, and run nothing
    launch_at_ernies_widths()
    return {it.name: it.metadata.shared for it in sorted(compiled, key=lambda it: it.metadata.shared)}


def test_every_kernel_compiles_for_ampere_and_fits_in_its_shared_memory():
    # In another process, because Triton chooses its interpreter once, on import.
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    out = subprocess.check_output([sys.executable, "-m", __name__], cwd=ROOT, env=environment)
    shared = json.loads(out.splitlines()[-1])
    source = "".join(file.read_text() for file in ROOT.glob("keenvl/kernels/fused/*.py"))
    assert shared.keys() == set(re.findall(r"^def (_\w+_kernel)\(", source, re.MULTILINE))
    assert max(shared.values()) <= SHARED_BYTES, shared


if __name__ == "__main__":
    print(json.dumps(shared_bytes_by_kernel()))
