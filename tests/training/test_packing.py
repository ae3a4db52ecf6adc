"""Documents that share a row do not attend to each other."""

import pytest
import torch

LENGTHS = (5, 1, 7)


@pytest.mark.parametrize(
    "mask",
    [None, [1] * 13, [0, 0, *[1] * 13, 0], [*[1] * 3, 0, *[1] * 3, 0, 0, *[1] * 7]],
    ids=["no mask", "ones", "padded", "holes"],
)
def test_each_document_is_as_if_alone(tiny, mask):
    documents = torch.randint(3, 300, (1, sum(LENGTHS)))
    alone = torch.cat([tiny.model(ids).logits for ids in documents.split(LENGTHS, dim=1)], dim=1)
    real = torch.tensor([mask or [1] * 13]).bool()
    ids = torch.zeros_like(real, dtype=torch.int64).masked_scatter(real, documents)
    positions = torch.ones_like(ids).masked_scatter(real, torch.cat([torch.arange(length) for length in LENGTHS]))
    packed = tiny.model(ids, attention_mask=mask and real.long(), position_ids=positions).logits
    torch.testing.assert_close(packed[real], alone[0], atol=2e-5, rtol=0)


def test_a_gap_in_the_positions_does_not_cut_a_masked_row(tiny):
    ids, positions = torch.randint(3, 300, (1, 8)), torch.tensor([[0, 1, 2, 3, 14, 15, 16, 17]])
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "position_ids": positions}
    ours, expected = (model(**inputs).logits for model in (tiny.model, tiny.stock))
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=0)


@pytest.mark.filterwarnings("error:The input is longer")
def test_the_context_limits_each_document_and_not_their_sum(ernie):
    ids, positions = torch.full((1, 2100), 5), torch.arange(2100)[None]
    assert ernie.model(ids, position_ids=positions % 100, logits_to_keep=1).logits.isfinite().all()
    with pytest.warns(UserWarning, match="context of 2048"):
        ernie.model(ids, position_ids=positions % 2050)


def test_boundaries_without_positions_are_refused(ernie):
    with pytest.raises(ValueError, match="need position_ids"):
        ernie.model(torch.full((1, 4), 5), cu_seq_lens_q=torch.tensor([0, 2, 4]))
