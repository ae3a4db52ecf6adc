"""Each Triton kernel against the PyTorch reference: on the GPU if there is one, else in Triton's interpreter."""

import pytest
import torch
import torch.nn.functional as F

from keenvl.kernels.backends import triton_ops
from keenvl.kernels.operands import AttentionPlan, CacheTable, DenseWeights, ExpertWeights, Norm, Rotation, Span
from keenvl.kernels.reference import REFERENCE

pytest.importorskip("triton")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(params=[torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)], ids=["fp32", "bf16"])
def draw(request):
    return lambda *shape, std=1.0: (torch.randn(shape, device=DEVICE) * std).to(request.param)


def widen(value):
    if isinstance(value, torch.Tensor):
        return value.float() if value.is_floating_point() else value
    if hasattr(value, "_fields"):
        return type(value)(*map(widen, value))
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


def test_rms_norm(draw):
    check_operation("rms_norm", draw(2, 3, 72), draw_norm(draw, 72))


@pytest.mark.parametrize("activation", ["silu", "quick_gelu"])
def test_activation_reads_column_slices(draw, activation):
    gate, up = draw(5, 2 * 1100).chunk(2, dim=-1)
    check_operation("activate", gate, activation, up)
    check_operation("activate", gate, activation)


@pytest.mark.parametrize(("width", "adjacent", "normed"), [(128, True, False), (80, False, False), (24, False, True)])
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


@pytest.mark.parametrize(("width", "adjacent", "normed"), [(128, True, False), (24, False, True)])
def test_decode_attention_writes_the_token_and_reads_only_the_filled_cache(draw, width, adjacent, normed):
    starts, column = [0, 70, 200], 200
    buffer = draw(3, 260, 2, 2, width)
    buffer[:, column:] = buffer[1, :70] = buffer[2] = torch.nan
    query, key, value = draw(3, 10, width).split([6, 2, 2], dim=1)
    rotation = draw_rotation(3, width, adjacent)
    norms = (draw_norm(draw, width), draw_norm(draw, width)) if normed else (None, None)

    def reference(query, key, value, buffer, query_norm, key_norm):
        new = torch.stack([REFERENCE.rotate(key, rotation, key_norm), value], dim=1)
        keys, values = torch.cat([buffer[:, :column], new[:, None]], dim=1).unbind(2)
        plan = AttentionPlan([Span(row, start, column + 1) for row, start in enumerate(starts)], causal=True)
        return REFERENCE.attend(REFERENCE.rotate(query, rotation, query_norm)[:, None], keys, values, plan)[:, 0]

    addresses = [[0] * 3, [row.data_ptr() for row in buffer]]
    table = CacheTable(*(torch.tensor(values, device=DEVICE) for values in (addresses, starts, [column] * 3)))
    out = triton_ops().decode_attend(query, key, value, rotation, norms if normed else None, table, 1)
    check(out, reference, query, key, value, buffer, *norms)
    check(buffer[:, column, 0], REFERENCE.rotate, key, rotation, norms[1])
    assert torch.equal(buffer[:, column, 1], value)
    assert buffer[:, column + 1 :].isnan().all()


@pytest.mark.parametrize("biased", [True, False])
def test_routing(biased):
    logits, members = torch.randn(9, 12, device=DEVICE), torch.arange(9, device=DEVICE) % 3 > 0
    arguments = logits, torch.randn(1, 12, device=DEVICE) / 5 if biased else None, 3, 1e-12, members if biased else None
    torch.testing.assert_close(triton_ops().route(*arguments), REFERENCE.route(*arguments))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_routing_gives_valid_distinct_ids_for_ties_and_nan():
    logits = torch.tensor([[0.0] * 6, [torch.nan] * 6], device=DEVICE)
    routing = triton_ops().route(logits, None, 3, 0.0, None)
    assert routing.ids.tolist() == [[0, 1, 2]] * 2
    assert routing.weights[1].isnan().all()


@pytest.mark.parametrize("tokens", [5, 70, pytest.param(3000, marks=pytest.mark.gpu)])
def test_grouped_experts_skip_tokens_of_another_group(draw, tokens):
    members = torch.arange(tokens, device=DEVICE) % 4 > 0
    check_operation("experts", draw(tokens, 72), draw_routing(tokens, 6, 3, members), draw_experts(draw, 6, 72, 40))


def test_projection_fuses_the_norm_three_matrices_and_the_residual(draw):
    x, residual, norm = draw(2, 600), draw(2, 22), draw_norm(draw, 600)
    weights = [draw(height, 600, std=600**-0.5) for height in (12, 6, 4)]

    def reference(x, norm, residual, *weights):
        return residual + F.linear(REFERENCE.rms_norm(x, norm), torch.cat(weights))

    check(triton_ops().project(x, weights, norm, residual), reference, x, norm, residual, *weights)


@pytest.mark.parametrize(("with_dense", "with_experts"), [(True, True), (True, False), (False, True)])
def test_matrix_vector_feed_forward(draw, with_dense, with_experts):
    x, norm, routing = draw(2, 40), draw_norm(draw, 40), draw_routing(2, 5, 2)
    dense = DenseWeights(*draw(2, 18, 40, std=0.16), draw(40, 18, std=0.2)) if with_dense else None
    experts = draw_experts(draw, 5, 40, 12) if with_experts else None

    def reference(x, norm, dense, experts):
        normed = REFERENCE.rms_norm(x, norm)
        if dense:
            x = x + F.linear(F.silu(F.linear(normed, dense.gate)) * F.linear(normed, dense.up), dense.down)
        return x + REFERENCE.experts(normed, routing, experts) if experts else x

    out = triton_ops().feed_forward(x, norm, dense, experts and (experts, routing))
    check(out, reference, x, norm, dense, experts)
