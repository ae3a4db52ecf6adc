"""The gated delta rule, in chunks and on Triton, against its definition token by token."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from keenvl.kernels.backends import triton_ops
from keenvl.kernels.recurrence import NO_SLOT, DeltaWeights, StateTable, state_size
from keenvl.kernels.reference import REFERENCE
from tests.kernels.test_triton import DEVICE, draw, draw_norm  # noqa: F401 (a fixture)

KEY_HEADS, HEADS, TAPS = 1, 2, 4
# Each sequence's tokens, and the slots that it reads and writes.
BATCHES = {
    "decoding": [(1, 2, 0), (1, NO_SLOT, 1), (1, 2, 3)],
    "mixed": [(1, 2, 0), (2, 2, 1), (18, NO_SLOT, 3), (3, 4, NO_SLOT)],
    "long": [(150, 2, 0)],
}


def token_by_token(projected, weights, slot):
    """The outputs of one sequence, and its slot afterwards, in float64."""
    (mixed, gates, rates, steps), width = (it.double() for it in projected), weights.key_width
    convolution, log_rate, step_bias, norm = (it.double() for it in (*weights[:3], weights.norm.weight))
    window, state = slot.double().tensor_split([(TAPS - 1) * len(convolution)])
    window, state, outputs = window.view(TAPS - 1, -1), state.view(HEADS, -1, width), []
    for x, gate, rate, step in zip(mixed, gates, rates, steps, strict=True):
        window = torch.cat([window[-(TAPS - 1) :], x[None]])
        query, key, value = F.silu((window * convolution.T).sum(0)).tensor_split([width, 2 * width])
        query, key = (it / (it @ it + 1e-6).sqrt() for it in (query, key))
        state = state * (-log_rate.exp() * F.softplus(step + step_bias)).exp()[:, None, None]
        state = state + (rate.sigmoid()[:, None] * (value.view(HEADS, -1) - state @ key))[..., None] * key
        read = F.rms_norm(state @ query / width**0.5, norm.shape, norm, weights.norm.eps)
        outputs.append(read.flatten() * F.silu(gate))
    return torch.stack(outputs), torch.cat([window[1:].flatten(), state.flatten()])


@pytest.mark.parametrize(
    ("backend", "name", "key_width", "value_width"),
    [
        *(("torch", name, 12, 6) for name in BATCHES),
        ("triton", "decoding", 12, 20),
        ("triton", "mixed", 12, 6),
        ("triton", "long", 12, 40),
        *(pytest.param("triton", name, 128, 128, marks=pytest.mark.gpu) for name in BATCHES),
    ],
)
def test_outputs_and_states(draw, backend, name, key_width, value_width):  # noqa: F811
    channels, counts = 2 * key_width + HEADS * value_width, [count for count, *_ in BATCHES[name]]
    weights = DeltaWeights(
        draw(channels, TAPS, std=0.5), draw(HEADS) - 2, draw(HEADS), draw_norm(draw, value_width), KEY_HEADS, key_width
    )
    widths = [channels, HEADS * value_width, HEADS, HEADS]
    projected = draw(sum(counts) + 2, sum(widths)).split(widths, dim=1)  # which ends in padding, as in a graph
    store = torch.randn(5, state_size(channels, TAPS, HEADS, key_width, value_width), device=DEVICE)
    before, host = store.clone(), np.column_stack([np.cumsum([0, *counts[:-1]]), BATCHES[name]])
    addresses, listed = (
        torch.tensor([0, store.data_ptr()], device=DEVICE),
        F.pad(torch.tensor(host, device=DEVICE), (0, 0, 0, 1)),
    )
    table = StateTable([store[:0], store], host, addresses, listed, name == "decoding")

    out = (triton_ops() if backend == "triton" else REFERENCE).delta_rule(projected, weights, table, 1)
    expected, most = before.clone(), 1e-5 if out.dtype == torch.float32 else 1e-2
    for first, count, source, target in host:
        own = [it[first : first + count] for it in projected]
        outputs, after = token_by_token(own, weights, before[source] * float(source != NO_SLOT))
        assert (out[first : first + count] - outputs).norm() <= most * outputs.norm()
        if target != NO_SLOT:
            expected[target] = after
    assert ((store - expected).norm(dim=1) <= most * expected.norm(dim=1)).all()
    assert torch.equal(store[[2, 4]], before[[2, 4]])
