"""Paged attention, on Triton and in PyTorch, against attention over each sequence's keys laid out in a row."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from keenvl.engine.batch import Batch, Pages
from keenvl.engine.tokens import text_tokens
from keenvl.kernels.backends import triton_ops
from keenvl.kernels.byte_cache import from_bytes, to_bytes
from keenvl.kernels.reference import REFERENCE
from tests.kernels.test_triton import DEVICE, check, draw, draw_norm, draw_rotation, widen  # noqa: F401 (a fixture)

decode_attention = pytest.importorskip("keenvl.kernels.fused.decode_attention")
PAGE = 64
# Each sequence's new tokens and length.
BATCHES = {
    "decoding": [(1, 201), (1, 1), (1, 64), (1, 65), (1, 65)],
    "prompts": [(140, 140), (37, 150), (1, 70)],
    "mixed": [(1, 130), (1, 3), (5, 129), (2, 2)],
    "many": [(1, 3 + row) for row in range(9)],
    "drafts": [(1, 130), (16, 135), (3, 65), (8, 8)],
    "a draft": [(7, 194)],
    "many drafts": [(1 + row, 60 + row) for row in range(7)],
    "drafts and prompts": [(1, 70), (6, 131), (5, 129), (1, 9)],
}
DECODING = {"drafts": 4, "a draft": 1, "many drafts": 7, "drafts and prompts": 2}


@pytest.fixture
def fill_the_card(monkeypatch):
    """Call it to have decoding split its keys among about so many programs in all."""

    def fill(programs):
        card = SimpleNamespace(processors=programs)
        monkeypatch.setattr(decode_attention, "limits", lambda device: card)
        for name in ("_TILE", "_BYTES_TILE"):
            monkeypatch.setattr(decode_attention, name, getattr(decode_attention, name)._replace(programs=1, rounds=1))

    return fill


@pytest.mark.parametrize(
    ("name", "width", "normed", "window", "is_padded"),
    [
        ("decoding", 128, False, None, True),
        ("decoding", 24, True, 70, False),
        ("prompts", 128, False, None, False),
        ("prompts", 24, True, 20, True),
        ("mixed", 24, True, None, True),
        ("many", 24, False, None, True),
        ("drafts", 128, True, None, False),
        ("a draft", 24, False, 4, True),
        ("many drafts", 24, False, 20, True),
        ("drafts and prompts", 24, True, None, False),
        ("drafts and prompts", 24, True, 70, True),
    ],
)
@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_new_tokens_are_stored_and_only_a_sequences_own_are_read(
    draw,  # noqa: F811
    fill_the_card,
    backend,
    name,
    width,
    normed,
    window,
    is_padded,
):
    if name.startswith("many"):  # as in a large batch, the keys are not split
        fill_the_card(1)
    (counts, lengths), ops = zip(*BATCHES[name], strict=True), triton_ops() if backend == "triton" else REFERENCE
    shuffled = iter(np.random.default_rng(0).permutation(16) * PAGE)
    pages = [np.array([next(shuffled) for _ in range(-(-length // PAGE))]) for length in lengths]
    slots = [(own[:, None] + np.arange(PAGE)).ravel()[:length] for own, length in zip(pages, lengths, strict=True)]
    store = draw(16 * PAGE, 2, 2, width).fill_(torch.nan)
    pasts = [draw(length - count, 2, 2, width) for count, length in BATCHES[name]]
    for own, past in zip(slots, pasts, strict=True):
        store[own[: len(past)]] = past

    total = sum(counts)
    described = text_tokens(0, np.zeros(total, int)), list(counts), list(lengths)
    batch = Batch(*described, [store[:0], store], [Pages((1,), pages)], PAGE, [0], decoding=DECODING.get(name, 0))
    shape = batch.shape.rounded_up(len(counts)) if is_padded else batch.shape
    packed = batch.pack(shape)
    table = batch.view(shape, packed, torch.from_numpy(packed).to(DEVICE), None).tables[1]
    query, key, value = draw(shape.tokens, 10, width).split([6, 2, 2], dim=1)
    rotation = draw_rotation(shape.tokens, width, adjacent=not normed)
    norms = (draw_norm(draw, width), draw_norm(draw, width)) if normed else (None, None)

    def expected(query, key, value, pasts, query_norm, key_norm):
        queries = REFERENCE.rotate(query, rotation, query_norm)[:total].split(counts)
        news = torch.stack([REFERENCE.rotate(key, rotation, key_norm), value], dim=1)[:total].split(counts)
        outs = []
        for own, past, new in zip(queries, pasts, news, strict=True):
            keys, values = torch.cat([past, new]).permute(1, 2, 0, 3)
            age = torch.arange(len(past), keys.shape[1])[:, None] - torch.arange(keys.shape[1])
            mask = ((age >= 0) & (age < (window or 10**6))).to(DEVICE)
            outs.append(F.scaled_dot_product_attention(own.transpose(0, 1), keys, values, mask, enable_gqa=True))
        return torch.cat(outs, dim=1).transpose(0, 1)

    arguments = rotation, norms if normed else None, table, 1, window
    out = ops.attend_paged(query, (key, value), *arguments)
    check(out[:total], expected, query, key, value, pasts, *norms)
    assert out.isfinite().all()
    written = np.concatenate([own[len(past) :] for own, past in zip(slots, pasts, strict=True)])
    assert torch.equal(store[written, 1], value[:total])
    assert store.isfinite().flatten(1).any(1).sum() == sum(lengths)
    if name in ("mixed", "drafts"):  # a later layer that shares these keys
        shared, decoding = ops.attend_paged(query, None, *arguments), 0 if table.has_drafts else len(table.rows)
        check(shared[:total], expected, query, key, value, pasts, *norms)
        assert torch.equal(shared[decoding:], out[decoding:])  # a decoding row sums its new token apart


@pytest.mark.parametrize(
    ("width", "window"),
    [(24, None), (24, 20), *(pytest.param(*it, marks=pytest.mark.gpu) for it in ((256, 70), (512, None)))],
)
def test_keys_ahead_another_scale_and_a_norm_on_the_values(draw, width, window):  # noqa: F811
    """The second sequence resumes inside one picture, and has another that crosses a page and a tile."""
    counts, lengths, pages = [1, 70], [9, 80], [np.array([2 * PAGE]), np.array([PAGE, 0])]
    tokens = text_tokens(0, np.zeros(71, int))
    tokens["ahead"][1:6], tokens["ahead"][20:68] = range(4, -1, -1), range(47, -1, -1)
    norms = [draw_norm(draw, width)._replace(offset=offset) for offset in (1.0, 1.0, 0.0)]
    heads, rotation = list(draw(71, 10, width).split([6, 2, 2], dim=1)), draw_rotation(71, width, False)

    def run(heads, norms, store, ops=REFERENCE):
        batch = Batch(tokens, counts, lengths, [store.clone()], [Pages((0,), pages)], PAGE, [0])
        packed = batch.pack(batch.shape)
        view = batch.view(batch.shape, packed, torch.from_numpy(packed).to(DEVICE), None)
        return ops.attend_paged(
            heads[0], heads[1:], rotation, norms, view.tables[0], 0, window, 0.3 / width**0.5, view.ahead
        )

    arguments = heads, norms, draw(3 * PAGE, 2, 2, width)
    check(run(*arguments, triton_ops()), run, *arguments)


@pytest.mark.parametrize(
    ("name", "width", "window"),
    [
        ("mixed", 24, None),
        ("a draft", 24, 20),
        ("many", 16, None),
        *(
            pytest.param(*it, marks=pytest.mark.gpu)
            for it in (("decoding", 128, None), ("prompts", 128, 70), ("mixed", 256, None))
        ),
    ],
)
def test_a_store_of_8_bits_gives_what_its_floats_give(draw, name, width, window):  # noqa: F811
    (counts, lengths), shuffled = (
        zip(*BATCHES[name], strict=True),
        iter(np.random.default_rng(0).permutation(16) * PAGE),
    )
    pages = [np.array([next(shuffled) for _ in range(-(-length // PAGE))]) for length in lengths]
    store, used = to_bytes(draw(16 * PAGE, 2, 3, width) * draw(16 * PAGE, 2, 3, 1)), np.zeros(16 * PAGE, bool)
    for own, (count, length) in zip(pages, BATCHES[name], strict=True):
        used[(own[:, None] + np.arange(PAGE)).ravel()[: length - count]] = True
    store[~used] = -1  # which makes each scale a NaN
    query, *new = draw(sum(counts), 12, width).split([6, 3, 3], dim=1)
    rotation, norms = draw_rotation(sum(counts), width, False), [draw_norm(draw, width) for _ in range(3)]

    def run(ops, store, query, new, norms):
        described = text_tokens(0, np.zeros(sum(counts), int)), list(counts), list(lengths)
        batch = Batch(*described, [store], [Pages((0,), pages)], PAGE, [0], decoding=DECODING.get(name, 0))
        packed = batch.pack(batch.shape)
        table = batch.view(batch.shape, packed, torch.from_numpy(packed).to(DEVICE), None).tables[0]
        return ops.attend_paged(query, new, rotation, norms, table, 0, window)

    exact = from_bytes(store, width, torch.float32)
    run(REFERENCE, exact, query.float(), [it.float() for it in new], widen(norms))
    for ops in (triton_ops(), REFERENCE):
        out = run(ops, written := store.clone(), query, new, norms)
        floats = from_bytes(written, width, torch.float32)
        assert torch.equal(floats.isnan(), exact.isnan())
        steps = (0.5 / 127 + 4 * torch.finfo(query.dtype).eps) * exact.abs().amax(-1, keepdim=True)
        assert not ((floats - exact).abs() > steps).any()
        check(out, lambda query, norms: run(REFERENCE, floats.to(query.dtype), query, None, norms), query, norms)  # noqa: B023


@pytest.mark.parametrize(
    ("width", "group", "tokens", "in_bytes", "window"),
    [
        (16, 2, 1, True, 150),
        (32, 2, 1, True, None),
        *(
            pytest.param(*it, marks=pytest.mark.gpu)
            for it in (
                (128, 2, 1, False, None),
                (128, 2, 1, True, None),
                (128, 2, 6, True, None),
                (128, 5, 13, False, None),
                (128, 8, 13, True, None),
                (256, 2, 1, True, 300),
            )
        ),
    ],
)
def test_a_program_walks_over_many_blocks_of_keys(fill_the_card, width, group, tokens, in_bytes, window):
    """As in a large batch. For a few rows, a GPU has a program for each block."""
    dtype = {16: torch.float32, 32: torch.float16}.get(width, torch.bfloat16)
    floats = torch.randn(24 * PAGE, 2, 2, width, device=DEVICE).to(dtype)
    query, key, value = (
        torch.randn(2 * tokens, 2 * group + 4, width, device=DEVICE).to(dtype).split([2 * group, 2, 2], 1)
    )
    pages, rotation = (
        np.random.default_rng(0).permutation(24).reshape(2, 12) * PAGE,
        draw_rotation(2 * tokens, width, False),
    )

    def attend(ops, kind):
        store = to_bytes(floats) if in_bytes else floats.to(kind, copy=True)
        described = text_tokens(0, np.zeros(2 * tokens, int)), [tokens] * 2, [761, 450]
        batch = Batch(*described, [store], [Pages((0,), list(pages))], PAGE, [0], decoding=2 * (tokens > 1))
        packed = batch.pack(batch.shape)
        table = batch.view(batch.shape, packed, torch.from_numpy(packed).to(DEVICE), None).tables[0]
        return ops.attend_paged(query.to(kind), (key.to(kind), value.to(kind)), rotation, None, table, 0, window)

    exact, rounded = attend(REFERENCE, torch.float32), attend(REFERENCE, dtype)
    for programs in (1, 12, 48):  # no merge, and each way to merge
        fill_the_card(programs)
        out = attend(triton_ops(), dtype)
        assert (out - exact).norm() <= max(1e-5 * exact.norm(), 1.5 * (rounded - exact).norm())
