"""Drawing a token, and which of transformers' processors the kernel takes over."""

import pytest
import torch
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from keenvl.engine.drawing import split_off_warping
from keenvl.engine.sampling import draw
from keenvl.kernels.operands import Warping

HEAT, TOP_K, TOP_P = TemperatureLogitsWarper(0.7), TopKLogitsWarper(5), TopPLogitsWarper(0.9)


def test_draws_in_pytorch():
    probabilities, count = torch.tensor([0.3, 0.0, 0.55, 0.15]), 2000
    shares = torch.bincount(draw(probabilities.expand(count, -1).contiguous(), range(count))) / count
    assert ((shares - probabilities).abs() <= 4 * (probabilities * (1 - probabilities) / count).sqrt()).all()


@pytest.mark.parametrize(
    ("processors", "left", "warping"),
    [
        ([HEAT, TOP_K, TOP_P], 0, Warping(0.7, 5, 0.9)),
        ([HEAT, TOP_P], 0, Warping(0.7, None, 0.9)),
        ([TOP_P, TOP_K], 1, Warping(top_k=5)),
        ([HEAT, TOP_K, MinPLogitsWarper(0.1)], 3, Warping()),
        ([HEAT, TopKLogitsWarper(5, filter_value=0.0), TOP_P], 2, Warping(top_p=0.9)),
        ([TOP_K, TopPLogitsWarper(0.9, min_tokens_to_keep=2)], 2, Warping()),
    ],
)
def test_the_kernel_takes_only_the_last_processors_and_only_in_its_own_order(processors, left, warping):
    assert split_off_warping(processors) == (processors[:left], warping)
