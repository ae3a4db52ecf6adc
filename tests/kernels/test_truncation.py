"""The top-k and top-p kernels against transformers' warpers."""

import pytest
import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

from keenvl.kernels.backends import triton_ops
from tests.kernels.test_triton import DEVICE

VOCABULARY = 151_936 if DEVICE == "cuda" else 1500


@pytest.fixture
def scores():
    """Rows that are flat, peaked, full of ties, and nearly all forbidden."""
    rows = torch.randn(4, VOCABULARY, device=DEVICE) * torch.tensor([[0.01], [5], [2], [1]], device=DEVICE)
    rows[0] -= 30
    rows[2] = rows[2].round()
    rows[3, 7:], rows[3, 0] = -torch.inf, torch.finfo().min
    return rows


@pytest.mark.parametrize("k", [1, 50, 10**6])
def test_top_k(scores, k):
    assert torch.equal(triton_ops().keep_top_k(scores, k), TopKLogitsWarper(k)(None, scores))


@pytest.mark.parametrize("p", [0.0, 0.3, 0.9])
def test_top_p(scores, p):
    """transformers gets float64, where its running sum is exact enough. Its sort leaves ties in no set order."""
    kept, expected = triton_ops().keep_top_p(scores, p), TopPLogitsWarper(p)(None, scores.double()).float()
    assert torch.equal(kept.sort().values, expected.sort().values)
    assert ((kept == scores) | kept.isneginf()).all()


def test_top_p_keeps_one_of_two_best_tokens_when_one_is_enough():
    scores = torch.tensor([[1.0, 3.0, -0.0, 3.0, 0.0]], device=DEVICE)
    assert triton_ops().keep_top_p(scores, 0.1).isfinite().tolist() == [[False, False, False, True, False]]


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("value", [torch.nan, -torch.nan, torch.inf])
def test_a_score_that_sampling_refuses_is_not_hidden(value):
    scores = torch.tensor([[1.0, value, 2.0, 0.0]], device=DEVICE)
    for kept in (triton_ops().keep_top_k(scores, 1), triton_ops().keep_top_p(scores, 0.5)):
        assert kept.softmax(1).isnan().all()
