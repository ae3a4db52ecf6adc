"""Both back ends' draw against transformers' warpers and `torch.multinomial`'s race, on the same noise."""

import pytest
import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

from keenvl.kernels.backends import triton_ops
from keenvl.kernels.operands import DrawParams
from keenvl.kernels.reference import REFERENCE
from tests.kernels.test_triton import DEVICE

VOCABULARY, REPEATS = (151_936, 50) if DEVICE == "cuda" else (300, 1)


@pytest.fixture(autouse=True)
def several_steps_a_row(monkeypatch):
    if DEVICE == "cpu":
        monkeypatch.setattr("keenvl.kernels.fused.sampling.LANES", 128)


@pytest.fixture(params=["triton", "torch"])
def ops(request):
    return triton_ops() if request.param == "triton" else REFERENCE


@pytest.fixture
def draw(ops):
    return lambda scores, noise, **params: ops.draw(scores, noise, [DrawParams(**params)] * len(scores)).tolist()


def warped(scores, temperature=1.0, top_k=None, top_p=1.0):
    """In float64, where transformers' running sum is exact enough, and sorted first, so that ties keep their order."""
    ascending, order = (scores.double() / temperature).sort(stable=True)
    ascending = TopKLogitsWarper(top_k or VOCABULARY)(None, ascending)
    if top_p < 1:
        ascending = TopPLogitsWarper(top_p)(None, ascending).sort().values
    return ascending.scatter(1, order, ascending)


@pytest.mark.parametrize(
    "warping",
    [
        {},
        {"top_k": 1},
        {"top_k": 50, "temperature": 1e9},
        {"top_k": VOCABULARY // 2},
        {"top_k": 10**10, "top_p": 0.0},
        {"top_p": 0.3},
        {"top_k": 50, "top_p": 0.9, "temperature": 0.7},
        {"top_k": 9, "top_p": 0.47, "temperature": 3.0},
    ],
    ids=str,
)
@pytest.mark.parametrize("skew", [1, 8], ids=["fair noise", "noise that favours unlikely tokens"])
def test_the_winner_is_the_one_that_masking_first_gives(draw, warping, skew):
    """On rows that are flat, peaked, full of ties, and nearly all forbidden."""
    scores = torch.randn(REPEATS, 4, VOCABULARY, device=DEVICE) * torch.tensor([[0.01], [5], [2], [1]], device=DEVICE)
    scores[:, 0] -= 30
    scores[:, 2] = scores[:, 2].round()
    scores[:, 3, 7:], scores[:, 3, 0] = -torch.inf, torch.finfo().min
    scores = scores.flatten(0, 1)
    noise = (torch.empty_like(scores).exponential_() ** skew).clamp(min=1e-37)
    expected = (warped(scores, **warping).softmax(1) / noise).argmax(1)
    assert draw(scores, noise, **warping) == expected.tolist()


@pytest.mark.parametrize("k", [1, 2, 7, 50, 200])
def test_top_k_ends_exactly_at_the_kth_best(draw, k):
    """The noise makes the worst token that is let in win. In the last row, the best tokens share the kernel's lanes."""
    ranks = torch.stack([torch.randperm(VOCABULARY), torch.arange(VOCABULARY), (torch.arange(VOCABULARY) % 128)])
    ranks = ranks.argsort(stable=True).argsort().to(DEVICE)
    tokens = draw(-1e-5 * ranks, 1 / (1 + ranks), top_k=k)
    assert ranks[range(3), tokens].tolist() == [k - 1] * 3


def test_top_p_keeps_one_of_two_best_tokens_when_one_is_enough(draw):
    scores, noise = torch.tensor([[[1.0, 3.0, -0.0, 3.0, 0.0]], [[1, 1e-3, 1, 1, 1]]], device=DEVICE)
    assert draw(scores, noise, top_p=0.1) == [3]
    assert draw(scores, noise, top_p=0.6) == [1]


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize(("temperature", "token"), [(1e-60, 2), (float("inf"), 0)])
def test_extreme_temperatures(draw, temperature, token):
    scores, noise = torch.tensor([[[1.0, -torch.inf, 9.0]], [[0.5, 0.1, 1.0]]], device=DEVICE)
    assert draw(scores, noise, temperature=temperature) == [token]


@pytest.mark.parametrize("row", [[1, torch.nan, 2], [1, -torch.nan, 2], [1, torch.inf, 2], [-torch.inf] * 3], ids=str)
def test_a_row_with_nothing_to_draw_from_gets_token_zero(draw, row):
    scores = torch.tensor([row, [0, 99, 0]], device=DEVICE)
    assert draw(scores, torch.ones_like(scores), top_k=2, top_p=0.5) == [0, 1]


def test_each_row_has_its_own_settings(ops):
    scores, noise = torch.tensor([[[3.0, 2.0, 1.0]], [[1, 0.1, 0.001]]], device=DEVICE).repeat(1, 4, 1)
    params = [DrawParams(), DrawParams(top_k=2), DrawParams(top_p=0.5), DrawParams(temperature=0.01)]
    assert ops.draw(scores, noise, params).tolist() == [2, 1, 0, 0]


def test_noise_is_exponential_and_follows_each_rows_seed(ops):
    noise = ops.exponential_noise([7, 2**62, 7], torch.empty(3, 20_001, device=DEVICE))
    assert torch.equal(noise[0], noise[2])
    assert abs(torch.corrcoef(noise)[0, 1]) < 0.03
    assert torch.corrcoef(noise[0, :-1].view(-1, 8).T).triu(1).abs().max() < 0.08  # neighbours share a counter
    uniform = (-noise[:2]).exp().sort().values.cpu()
    assert (uniform - torch.linspace(0, 1, 20_001)).abs().max() < 0.015
