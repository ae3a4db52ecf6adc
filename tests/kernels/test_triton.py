"""Each Triton kernel against the PyTorch reference: on the GPU if there is one, else in Triton's interpreter."""

import functools
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from keenvl.kernels.backends import _choose, triton_ops
from keenvl.kernels.operands import (
    AttentionPlan,
    DenseWeights,
    ExpertWeights,
    LowRank,
    Norm,
    Rotation,
    Span,
)
from keenvl.kernels.packing import Packed, unpack
from keenvl.kernels.reference import REFERENCE
from tests.support.packed import PACKINGS, random_packed

pytest.importorskip("triton")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(params=[torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)], ids=["fp32", "bf16"])
def draw(request):
    return lambda *shape, std=1.0: (torch.randn(shape, device=DEVICE) * std).to(request.param)


def widen(value):
    if isinstance(value, torch.Tensor):
        return value.float() if value.is_floating_point() else value
    if isinstance(value, Packed):
        return unpack(value._replace(packing=replace(value.packing, dtype=torch.float32)))
    if hasattr(value, "_fields"):
        return type(value)(*map(widen, value))
    if isinstance(value, list):
        return list(map(widen, value))
    return value


def check(actual, reference, *arguments):
    """Float32 agrees to rounding. In bf16 the kernel is within 1.5 times the bf16 reference's distance from float32."""
    exact = reference(*map(widen, arguments))
    if actual.dtype == torch.float32:
        torch.testing.assert_close(actual, exact, atol=2e-5, rtol=1e-5)
    else:
        assert (actual.float() - exact).norm() <= 1.5 * (reference(*arguments).float() - exact).norm()


def check_operation(name, *arguments):
    check(getattr(triton_ops(), name)(*arguments), getattr(REFERENCE, name), *arguments)


def draw_norm(draw, width):
    return Norm(1 + draw(width, std=0.3), 1e-2)


def draw_rotation(tokens, width, adjacent):
    angles = torch.randn(tokens, width, device=DEVICE)
    return Rotation(angles.cos(), angles.sin(), adjacent)


def draw_experts(draw, count, hidden, width):
    return ExpertWeights(draw(count, 2 * width, hidden, std=hidden**-0.5), draw(count, hidden, width, std=width**-0.5))


def draw_routing(tokens, count, top_k, members=None):
    return REFERENCE.route(torch.randn(tokens, count, device=DEVICE), None, top_k, 0.0, members)


@pytest.mark.parametrize(("span", "offset"), [(8, 1.0), (12, 0.0)])
def test_rotation_within_runs_of_channels_after_an_offset_norm(draw, span, offset):
    rotation, norm = draw_rotation(3, 24, False)._replace(span=span), draw_norm(draw, 24)._replace(offset=offset)
    check_operation("rotate", draw(3, 5, 24), rotation, norm)
    check_operation("rms_norm", draw(3, 24), norm)


@pytest.mark.parametrize("count", [1, 2])
def test_adding_normed_parts(draw, count):
    def expected(x, parts, norms, scalar):
        total = sum(map(REFERENCE.rms_norm, parts, norms))
        return (x + (total if count == 1 else REFERENCE.rms_norm(total, norms[2]))) * (1 if scalar is None else scalar)

    norms = [draw_norm(draw, 72)._replace(offset=2.0 - count) for _ in range(2 * count - 1)]
    arguments = draw(3, 72), [draw(3, 72) for _ in range(count)], norms, draw(1) if count == 2 else None
    check(triton_ops().add_normed(*arguments), expected, *arguments)


def test_routing_by_scaled_logits_with_a_gain_for_each_expert():
    logits, gains = torch.randn(3, 6, device=DEVICE), torch.randn(6, device=DEVICE)
    ids, weights = REFERENCE.route(logits * 0.3, None, 2, 0.0, None)
    torch.testing.assert_close(tuple(triton_ops().route_scaled(logits, 0.3, 2, gains)), (ids, weights * gains[ids]))


def test_rms_norm(draw):
    check_operation("rms_norm", draw(2, 3, 72), draw_norm(draw, 72))


@pytest.mark.parametrize("adds", [True, False])
def test_layer_norm_after_a_sum(draw, adds):
    (x, added), norm, bias = draw(2, 2, 3, 72) + 1, draw_norm(draw, 72), draw(72)
    total, normed = triton_ops().add_and_layer_norm(x, added if adds else None, norm, bias)
    assert torch.equal(total, x + added if adds else x)
    check(
        normed,
        lambda x, added, norm, bias: F.layer_norm(x + added * adds, (72,), norm.weight, bias, norm.eps),
        x,
        added,
        norm,
        bias,
    )


@pytest.mark.parametrize("is_wide", [True, False])
def test_router_logits_are_as_exact_as_float32(draw, is_wide):
    x, weight = draw(70, 600), torch.randn(20, 600, device=DEVICE) / 25
    weight = weight if is_wide else weight.to(x.dtype)
    expected = (x.double() @ weight.double().T).float()
    torch.testing.assert_close(triton_ops().router_logits(x, weight), expected, atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize("activation", ["silu", "quick_gelu"])
def test_activation_reads_column_slices(draw, activation):
    gate, up = draw(5, 2 * 1100).chunk(2, dim=-1)
    check_operation("activate", gate, activation, up)
    check_operation("activate", gate, activation)


@pytest.mark.parametrize(
    ("width", "adjacent", "normed"), [(128, True, False), (80, False, False), (24, False, True), (72, True, True)]
)
def test_rotation(draw, width, adjacent, normed):
    x = draw(7, 3, 5, width)[:, 1]
    check_operation("rotate", x, draw_rotation(7, width, adjacent), draw_norm(draw, width) if normed else None)


@pytest.mark.parametrize("width", [8, 72, 80])
def test_tower_attention_stays_within_each_picture(draw, width):
    query, key, value = draw(1, 170, 3, 2, width).unbind(2)
    plan = AttentionPlan([Span(0, 0, 1), Span(0, 1, 140), Span(0, 140, 170)], causal=False)
    check_operation("attend", query, key, value, plan)


@pytest.mark.parametrize("new", [150, 37, 1])
def test_causal_attention_with_padding_and_a_cached_prefix(draw, new):
    key, value = draw(3, 160, 2, 1, 128)[:, :150].unbind(2)
    plan = AttentionPlan([Span(0, 0, 150), Span(1, 121, 150), Span(2, 0, 90)], causal=True)
    check_operation("attend", draw(3, new, 2, 128), key, value, plan)


@pytest.mark.parametrize("tokens", [9, 65])
@pytest.mark.parametrize("biased", [True, False])
def test_routing(biased, tokens):
    logits, members = torch.randn(tokens, 12, device=DEVICE), torch.arange(tokens, device=DEVICE) % 3 > 0
    arguments = logits, torch.randn(1, 12, device=DEVICE) / 5 if biased else None, 3, 1e-12, members if biased else None
    torch.testing.assert_close(triton_ops().route(*arguments), REFERENCE.route(*arguments))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("copies", [1, 33])
def test_routing_gives_valid_distinct_ids_for_ties_and_nan(copies):
    logits = torch.tensor([[0.0] * 6, [torch.nan] * 6] * copies, device=DEVICE)
    routing = triton_ops().route(logits, None, 3, 0.0, None)
    assert routing.ids.tolist() == [[0, 1, 2]] * 2 * copies
    assert routing.weights[1].isnan().all()


@pytest.mark.parametrize("tokens", [5, 70, pytest.param(3000, marks=pytest.mark.gpu)])
def test_grouped_experts_skip_tokens_of_another_group(draw, tokens):
    members = torch.arange(tokens, device=DEVICE) % 4 > 0
    check_operation("experts", draw(tokens, 72), draw_routing(tokens, 6, 3, members), draw_experts(draw, 6, 72, 40))


UNORDERED = [
    None,
    "nf4",
    "int4-zeros",
    "fp8",
    *(pytest.param(it, marks=pytest.mark.slow) for it in ("fp4", "int8", "int4", "nvfp4")),
]


def in_format(weight, format):
    """Other weights of the same shape."""
    if format is None or not isinstance(weight, torch.Tensor | tuple):
        return weight
    if hasattr(weight, "_fields"):
        return type(weight)(*(in_format(part, format) for part in weight))
    return random_packed(format, *weight.shape, dtype=weight.dtype, device=DEVICE)


@pytest.mark.parametrize("tokens", [7, *(pytest.param(count, marks=pytest.mark.gpu) for count in (30, 60, 3000))])
@pytest.mark.parametrize("format", [None, "nf4", "int8-ordered"], ids=str)
def test_two_groups_of_experts_in_one_pass(draw, tokens, format):
    x, shared, residual = draw(3, tokens, 72)
    in_second = torch.arange(tokens, device=DEVICE) % 3 > 0
    groups = [in_format(draw_experts(draw, 5, 72, width), format) for width in (40, 24)]
    scores = [(torch.randn(tokens, 5, device=DEVICE), torch.randn(1, 5, device=DEVICE) / 5) for _ in groups]

    def reference(x, shared, residual, groups):
        for (logits, bias), weights, members in zip(scores, groups, (~in_second, in_second), strict=True):
            shared = shared + REFERENCE.experts(x, REFERENCE.route(logits, bias, 2, 0.0, members), weights)
        return residual + shared

    routing = triton_ops().route_groups(scores, 2, 0.0, in_second)
    check(triton_ops().run_groups(x, routing, groups, lambda: shared, residual), reference, x, shared, residual, groups)


@pytest.mark.parametrize("format", PACKINGS)
def test_packed_experts_with_very_uneven_loads(draw, format):
    from keenvl.kernels.fused.packed import experts_product

    loads = torch.tensor([1, 0, 16, 17, 300] if DEVICE == "cuda" else [1, 0, 17], device=DEVICE)
    ids = torch.arange(len(loads), device=DEVICE).repeat_interleave(loads).flip(0)
    x, weight = draw(len(ids), 136), in_format(draw(len(loads), 40, 136), format)
    out = experts_product(x, weight, triton_ops().sort_picks(ids, len(loads)), uneven=True)
    check(out, lambda x, weight: (unpack(weight)[ids] @ x[..., None])[..., 0], x, weight)


@pytest.mark.parametrize("format", PACKINGS)
def test_unpacking(draw, format):
    weight = in_format(draw(2, 11, 600), format)
    torch.testing.assert_close(triton_ops().unpack(weight), unpack(weight))


@pytest.mark.parametrize("format", UNORDERED, ids=str)
def test_projection_fuses_the_norm_three_matrices_and_the_residual(draw, format):
    x, residual, norm = draw(2, 600), draw(2, 10), draw_norm(draw, 600)
    weights = [in_format(draw(height, 600, std=600**-0.5), format) for height in (4, 4, 2)]

    def reference(x, norm, residual, *weights):
        return residual + F.linear(REFERENCE.rms_norm(x, norm), torch.cat([unpack(weight) for weight in weights]))

    check(triton_ops().project(x, weights, norm, residual), reference, x, norm, residual, *weights)


def test_projection_by_columns_in_another_order(draw):
    x, norm, weight = draw(2, 100), draw_norm(draw, 100), in_format(draw(6, 100), "int8-ordered")

    def reference(x, norm, weight):
        return F.linear(REFERENCE.rms_norm(x, norm), unpack(weight))

    check(triton_ops().project(x, [weight], norm), reference, x, norm, weight)


@pytest.mark.parametrize("tokens", [5, *(pytest.param(count, marks=pytest.mark.gpu) for count in (20, 50, 70))])
@pytest.mark.parametrize("format", ["nvfp4", "int4-zeros", "int8-ordered"])
def test_packed_matrices_side_by_side(draw, format, tokens):
    x, weights = draw(1, tokens, 200), [in_format(draw(height, 200), format) for height in (20, 64, 64, 64, 20)]

    def reference(x, weights):
        return F.linear(x, torch.cat([unpack(weight) for weight in weights]))

    check(torch.cat(triton_ops().linears(x, weights), dim=-1), reference, x, weights)


def draw_16_bits(*shape, std=1.0):
    return (torch.randn(shape, device=DEVICE) * std).to(torch.bfloat16 if DEVICE == "cuda" else torch.float16)


@pytest.mark.parametrize("heights", [(256, 128, 384), (128, 256)], ids=str)
@pytest.mark.parametrize("tokens", [70, *(pytest.param(count, marks=pytest.mark.gpu) for count in (17, 64, 256))])
def test_plain_matrices_side_by_side(monkeypatch, tokens, heights):
    from keenvl.kernels.fused import joint

    x, weights = draw_16_bits(1, tokens, 768)[..., :640], [draw_16_bits(height, 640) for height in heights]
    monkeypatch.setattr(joint, "_STAGES", joint._stages(x))  # so that a smaller card takes it too
    for out, weight in zip(triton_ops().joint_linears(x, weights), weights, strict=True):
        check(out, F.linear, x, weight)

    odd = [weights[0][:100], weights[0].float(), weights[0][:, :512]]
    assert not any(triton_ops().joint_linears(x, [weights[0], other]) for other in odd)


@pytest.mark.gpu
@pytest.mark.parametrize("width", [1024, 2048])
def test_the_widths_that_have_tiles_of_their_own(width):
    x, norm, ops = draw_16_bits(1, width), draw_norm(draw_16_bits, width), triton_ops()
    weights, experts = (
        [draw_16_bits(height, width) for height in (1024, 40, 8)],
        draw_experts(draw_16_bits, 4, width, 256),
    )
    dense, routing = DenseWeights(*draw_16_bits(2, 72, width, std=0.03), draw_16_bits(width, 72)), draw_routing(1, 4, 2)

    def projected(x, norm, weights):
        return F.linear(REFERENCE.rms_norm(x, norm), torch.cat(weights))

    def fed_forward(x, norm, dense, experts):
        normed = REFERENCE.rms_norm(x, norm)
        shared = F.linear(F.silu(F.linear(normed, dense.gate)) * F.linear(normed, dense.up), dense.down)
        return x + shared + REFERENCE.experts(normed, routing, experts)

    check(ops.project(x, weights, norm), projected, x, norm, weights)
    check(ops.feed_forward(x, norm, dense, (experts, routing)), fed_forward, x, norm, dense, experts)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("format", PACKINGS)
def test_each_weight_that_the_tensor_cores_get_is_within_three_roundings(format, dtype):
    weight, identity = random_packed(format, 64, 512, dtype=dtype, device=DEVICE), torch.eye(512, device=DEVICE)
    seen = torch.cat([triton_ops().linear(rows, weight) for rows in identity.to(dtype).split(8)]).T
    limits = torch.finfo(dtype)
    torch.testing.assert_close(seen.float(), widen(weight), rtol=1.5 * limits.eps, atol=limits.tiny)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 2, 3, 8, 13, 16])
def test_a_few_tokens_on_the_tensor_cores(tokens):
    draw = draw_16_bits
    x, residual, norm, ops = draw(tokens, 1208), draw(tokens, 48), draw_norm(draw, 1208), triton_ops()
    x *= 1 + torch.arange(tokens, device=DEVICE)[:, None]
    weights = [draw(height, 1208, std=0.03) for height in (24, 8, 16)]
    dense = DenseWeights(*draw(2, 2104, 1208, std=0.03), draw(1208, 2104, std=0.2))
    assert ops.suits_few_rows(x, norm, [*weights, *dense[:3]])

    def projected(x, norm, residual, weights):
        return residual + F.linear(REFERENCE.rms_norm(x, norm), torch.cat(weights))

    def fed_forward(x, norm, dense):
        normed = REFERENCE.rms_norm(x, norm)
        return x + F.linear(F.silu(F.linear(normed, dense.gate)) * F.linear(normed, dense.up), dense.down)

    check(ops.project(x, weights, norm, residual), projected, x, norm, residual, weights)
    check(ops.feed_forward(x, norm, dense), fed_forward, x, norm, dense)


@pytest.mark.parametrize("ranks", [(3, 0, 8), (1, 4, 2), (0, 5), (16,)], ids=str)
def test_projection_with_lora_on_some_matrices(draw, ranks):
    x, norm = draw(2, 40), draw_norm(draw, 40)
    weights = [draw(height, 40, std=0.15) for height in (24, 8, 16)[: len(ranks)]]
    loras = [
        LowRank(draw(rank, 40, std=0.15), draw(len(weight), rank), 0.5 / rank) if rank else None
        for rank, weight in zip(ranks, weights, strict=True)
    ]

    def reference(x, norm, weights, loras):
        x = REFERENCE.rms_norm(x, norm)
        extras = [0 if lora is None else x @ lora.down.T @ lora.up.T * lora.scale for lora in loras]
        return torch.cat([F.linear(x, weight) + extra for weight, extra in zip(weights, extras, strict=True)], dim=1)

    check(triton_ops().project(x, weights, norm, adapters=loras), reference, x, norm, weights, loras)


def gradients(ops, name, seed, *arguments):
    """The result and the gradient of every float tensor among `arguments`, as one list."""
    leaves = []

    def leaf(value):
        if isinstance(value, torch.Tensor) and value.is_floating_point():
            leaves.append(value.clone().requires_grad_())
            return leaves[-1]
        if isinstance(value, list) and name == "project_with_lora":  # its weights are frozen
            return [part if isinstance(part, torch.Tensor) else leaf(part) for part in value]
        is_container = hasattr(value, "_fields") and not isinstance(value, (Packed, Rotation))
        return type(value)(*map(leaf, value)) if is_container else value

    out = getattr(ops, name)(*map(leaf, arguments))
    out = out.weights if name == "route" else torch.cat(out, dim=-1) if isinstance(out, list) else out
    return [out.detach(), *torch.autograd.grad(out, leaves, seed.to(out.dtype))]


def check_backward(name, seed, *arguments):
    ours = gradients(_choose("triton", seed, gradients=True), name, seed, *arguments)
    allowed, exact = (gradients(REFERENCE, name, seed, *given) for given in (arguments, map(widen, arguments)))
    # The float32 reference also has gradients for the weights that it unpacked.
    exact = [tensor for tensor in exact if tensor.shape in {own.shape for own in ours}]
    for own, rounded, wanted in zip(ours, allowed, exact, strict=True):
        if seed.dtype == torch.float32:
            torch.testing.assert_close(own, wanted, atol=1e-5 * float(wanted.abs().max()), rtol=1e-5)
        else:
            assert (own.float() - wanted).norm() <= 1.5 * (rounded.float() - wanted).norm()


@pytest.mark.parametrize("tokens", [20, pytest.param(3000, marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("format", "rank"), [(None, 0), (None, 20), ("nf4", 3), ("int8-ordered", 2)], ids=str)
def test_experts_backward(draw, tokens, format, rank):
    routing = draw_routing(tokens, 5, 2, torch.arange(tokens, device=DEVICE) % 4 > 0)
    weights = in_format(draw_experts(draw, 5, 72, 40), format)
    if rank:
        loras = [LowRank(draw(5, rank, wide, std=0.1), draw(5, tall, rank), 0.5) for tall, wide in ((80, 72), (72, 40))]
        weights = ExpertWeights(*weights[:2], *loras)
    check_backward("experts", draw(tokens, 72), draw(tokens, 72), routing, weights)


def test_experts_whose_results_are_unread_give_the_same_gradients(draw):
    x, seed = draw(9, 72).requires_grad_(), draw(9, 72)
    given = x, draw_routing(9, 5, 2, torch.arange(9, device=DEVICE) > 0), draw_experts(draw, 5, 72, 40)
    ops, leaves = _choose("triton", x, gradients=True), (x, given[1].weights.requires_grad_())
    with triton_ops().results_unread():
        unread = ops.experts(*given)
    assert unread.isnan().all()
    expected = torch.autograd.grad(ops.experts(*given), leaves, seed)
    torch.testing.assert_close(torch.autograd.grad(unread, leaves, seed), expected, atol=0, rtol=0)


@pytest.mark.parametrize("count", [7, 1000, 1030, 17_000])
def test_picks_are_sorted_in_their_order_without_those_of_other_groups(count):
    ids = torch.randint(4, (count,), device=DEVICE)
    order, counts = triton_ops().sort_picks(ids, 3)
    assert counts.tolist() == ids.bincount(minlength=4)[:3].tolist()
    assert order[: counts.sum()].tolist() == ids.argsort(stable=True)[: counts.sum()].tolist()


def test_routing_backward():
    logits, seed = torch.randn(9, 12, device=DEVICE), torch.randn(9, 3, device=DEVICE)
    check_backward("route", seed, logits, None, 3, 1e-12, torch.arange(9, device=DEVICE) % 3 > 0)


@pytest.mark.parametrize("format", [None, "fp4"], ids=str)
def test_projections_with_lora_backward(draw, format):
    weights = [in_format(draw(height, 72, std=0.1), format) for height in (48, 16)]
    loras = [LowRank(draw(rank, 72, std=0.1), draw(height, rank), 0.3 / rank) for height, rank in ((48, 8), (16, 3))]
    check_backward("project_with_lora", draw(2, 30, 64), draw(2, 30, 72), weights, loras)


@pytest.mark.parametrize("adjacent", [True, False])
def test_rotation_backward(draw, adjacent):
    angles = torch.randn(7, 12, device=DEVICE)
    pair = torch.stack([-angles, angles], dim=-1 if adjacent else -2).flatten(1)
    check_backward("rotate", draw(7, 3, 24), draw(7, 3, 24), Rotation(pair.cos(), pair.sin(), adjacent))


def test_slots_go_to_the_picked_experts_and_the_least_recently_used_is_evicted():
    holders, (last_used, tally) = torch.full((3,), -1, device=DEVICE), torch.zeros(5, device=DEVICE).long().split(3)
    host = torch.randn(9, 4, 6, pin_memory=DEVICE == "cuda")
    cache = torch.zeros(3, 4, 6, device=DEVICE)
    for picks, fetched in (([4, 7, 4], [4, 7, -1]), ([1], [1]), ([8, 4], [8, -1]), ([7, 8], [7, -1]), ([4], [-1])):
        slots, missed = triton_ops().assign_slots(torch.tensor([picks], device=DEVICE), holders, last_used, tally)
        triton_ops().copy_experts(cache, host, slots, missed)
        assert missed.tolist() == fetched
        assert torch.equal(cache[slots[0]].cpu(), host[picks])
    assert tally.tolist() == [9, 5]


def feed_forward_reference(routing, x, norm, dense, experts):
    normed = REFERENCE.rms_norm(x, norm)
    if dense:
        gate, up, down = map(unpack, dense[:3])
        x = x + F.linear(F.silu(F.linear(normed, gate)) * F.linear(normed, up), down)
    return x + REFERENCE.experts(normed, routing, experts) if experts else x


@pytest.mark.parametrize("with_dense", [True, False])
def test_matrix_vector_feed_forward_of_one_part(draw, with_dense):
    test_matrix_vector_feed_forward(draw, None, with_dense, not with_dense)


@pytest.mark.parametrize("format", UNORDERED, ids=str)
def test_matrix_vector_feed_forward(draw, format, with_dense=True, with_experts=True):
    x, norm, routing = draw(2, 40), draw_norm(draw, 40), draw_routing(2, 5, 2)
    dense = DenseWeights(*draw(2, 18, 40, std=0.16), draw(40, 18, std=0.2)) if with_dense else None
    experts = draw_experts(draw, 5, 40, 12) if with_experts else None
    dense, experts = in_format(dense, format), in_format(experts, format)

    out = triton_ops().feed_forward(x, norm, dense, experts and (experts, routing))
    check(out, functools.partial(feed_forward_reference, routing), x, norm, dense, experts)


def test_feed_forward_with_a_format_for_each_matrix(draw):
    x, norm, routing = draw(2, 40), draw_norm(draw, 40), draw_routing(2, 5, 2)
    dense, experts = DenseWeights(*draw(2, 18, 40, std=0.16), draw(40, 18, std=0.2)), draw_experts(draw, 5, 40, 12)
    experts = ExpertWeights(in_format(experts.gate_up, "nvfp4"), in_format(experts.down, "fp8"))
    out = triton_ops().feed_forward(x, norm, dense, (experts, routing))
    check(out, functools.partial(feed_forward_reference, routing), x, norm, dense, experts)


def test_feed_forward_with_gelu_an_offset_norm_a_gated_dense_part_and_no_residual(draw):
    x, norm, routing = draw(2, 40), Norm(draw(40, std=0.3), 1e-2, 1.0), draw_routing(2, 5, 2)
    dense = DenseWeights(*draw(2, 18, 40, std=0.16), draw(40, 18, std=0.2), "gelu_pytorch_tanh")
    experts, logits = draw_experts(draw, 5, 40, 12)._replace(activation=dense.activation), draw(2).float()

    def reference(x, norm, dense, experts):
        normed = REFERENCE.rms_norm(x, norm)
        inner = F.gelu(normed @ dense.gate.T, approximate="tanh") * (normed @ dense.up.T)
        return (inner @ dense.down.T * logits.sigmoid()[:, None]).to(x.dtype) + REFERENCE.experts(
            normed, routing, experts
        )

    check(
        triton_ops().feed_forward(x, norm, dense, (experts, routing), False, logits), reference, x, norm, dense, experts
    )


def test_grouped_experts_with_gelu(draw):
    arguments = (
        draw(9, 24),
        draw_routing(9, 3, 2),
        draw_experts(draw, 3, 24, 20)._replace(activation="gelu_pytorch_tanh"),
    )
    check_operation("experts", *arguments)
    check_backward("experts", draw(9, 24), *arguments)
