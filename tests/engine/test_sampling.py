"""Which of transformers' processors the draw takes over."""

import pytest
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from keenvl.engine.params import split_off_draw
from keenvl.kernels.operands import DrawParams

HEAT, TOP_K, TOP_P = TemperatureLogitsWarper(0.7), TopKLogitsWarper(5), TopPLogitsWarper(0.9)


@pytest.mark.parametrize(
    ("processors", "left", "params"),
    [
        ([HEAT, TOP_K, TOP_P], 0, DrawParams(0.7, 5, 0.9)),
        ([HEAT, TOP_P], 0, DrawParams(0.7, None, 0.9)),
        ([TOP_P, TOP_K], 1, DrawParams(top_k=5)),
        ([HEAT, TOP_K, MinPLogitsWarper(0.1)], 3, DrawParams()),
        ([HEAT, TopKLogitsWarper(5, filter_value=0.0), TOP_P], 2, DrawParams(top_p=0.9)),
        ([TOP_K, TopPLogitsWarper(0.9, min_tokens_to_keep=2)], 2, DrawParams()),
    ],
)
def test_the_draw_takes_only_the_last_processors_and_only_in_its_own_order(processors, left, params):
    assert split_off_draw(processors) == (processors[:left], params)
