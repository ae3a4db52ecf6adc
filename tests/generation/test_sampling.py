"""Both ways of drawing a token, against the distribution that transformers' top-p leaves."""

import pytest
import torch
from transformers import TopPLogitsWarper

from keenvl.generation.sampling import draw
from tests.generation.test_fast_path import DEVICE, ON_GPU

LIKELY = {4: 0.3, 0: 0.25, 4500: 0.2, 77: 0.1, 4999: 0.08}  # over two of the kernel's blocks; the rest share 0.07


def distribution():
    probabilities = torch.rand(5000)
    probabilities[list(LIKELY)] = 0
    probabilities *= (1 - sum(LIKELY.values())) / probabilities.sum()
    probabilities[list(LIKELY)] = torch.tensor(list(LIKELY.values()))
    return probabilities


def nucleus_of(probabilities, top_p):
    return TopPLogitsWarper(min(top_p, 1.0))(None, probabilities.log()[None])[0].softmax(0)


def on_the_kernel(probabilities, top_p):
    from keenvl.kernels.fused.nucleus import draw_from_nucleus

    seeds = torch.randint(2**62, (len(probabilities),), device=DEVICE)
    return draw_from_nucleus(probabilities.to(DEVICE), seeds, top_p).cpu()


def assert_drawn_from(tokens, expected):
    assert (expected[tokens] > 0).all()
    shares = torch.bincount(tokens, minlength=len(expected))[list(LIKELY)] / len(tokens)
    likely = expected[list(LIKELY)]
    assert ((shares - likely).abs() <= 4 * (likely * (1 - likely) / len(tokens)).sqrt()).all()


def test_draws_in_pytorch():
    expected = nucleus_of(distribution(), 0.8)
    assert_drawn_from(draw(expected.expand(2000, -1).contiguous(), range(2000)), expected)


@pytest.mark.parametrize("top_p", [0.0, 0.6, pytest.param(0.9, marks=pytest.mark.gpu), 2.0])
def test_draws_on_the_kernel(top_p):
    probabilities, count = distribution(), 40_000 if ON_GPU else 20
    assert_drawn_from(on_the_kernel(probabilities.expand(count, -1), top_p), nucleus_of(probabilities, top_p))


def test_the_kernel_ends_on_a_row_of_nan():
    probabilities = torch.stack([torch.full((50,), torch.nan), torch.eye(50)[33]])
    assert on_the_kernel(probabilities, 0.9).tolist() == [0, 33]
