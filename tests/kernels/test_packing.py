import pytest
import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit

from keenvl.kernels.packing import Packed, unpack
from keenvl.quantization.blockwise import pack, packing_for


def round_trip(weight, kind, double=False):
    packing = packing_for(kind, double, weight.shape[-1], weight.dtype)
    return unpack(Packed(pack(weight, packing), packing))


@pytest.mark.parametrize("kind", ["nf4", "fp4"])
def test_4_bit_weights_are_those_of_bitsandbytes(kind):
    weight = torch.randn(3, 10, 192)
    expected = dequantize_4bit(*quantize_4bit(weight, quant_type=kind))
    torch.testing.assert_close(round_trip(weight, kind), expected)


def test_double_quantisation_costs_no_more_than_bitsandbytes_own():
    weight = torch.randn(64, 2560) * torch.randn(64, 1).exp()
    weight[:, 100] *= 10
    theirs = dequantize_4bit(*quantize_4bit(weight, quant_type="nf4", compress_statistics=True))
    assert (round_trip(weight, "nf4", double=True) - weight).norm() <= 1.001 * (theirs - weight).norm()


def test_8_bit_weights_are_within_half_a_step():
    weight = torch.randn(5, 70)
    assert ((round_trip(weight, "int8") - weight).abs() <= weight.abs().amax(1, keepdim=True) / 254 + 1e-6).all()


@pytest.mark.gpu
def test_8_bit_weights_are_the_same_bytes_on_a_cpu_and_a_gpu():
    weight, packing = torch.randn(1000, 70), packing_for("int8", False, 70, torch.float32)
    assert torch.equal(pack(weight.cuda(), packing).cpu(), pack(weight, packing))


@pytest.mark.parametrize(("kind", "double"), [("nf4", False), ("nf4", True), ("fp4", True), ("int8", False)])
def test_zeros_stay_zeros(kind, double):
    weight = torch.zeros(2, 100)
    weight[1, 70] = 3
    torch.testing.assert_close(round_trip(weight, kind, double), weight)


def test_the_bytes_of_format_version_1():
    """Checkpoints hold these bytes, so they may never change."""
    weight = torch.zeros(1, 66)
    weight[0, [0, 1, 65]] = torch.tensor([2.0, -2.0, 0.5])
    codes, two, half = "f0" + "77" * 31 + "7f" + "77" * 31, "00000040", "0000003f"

    def packed(kind, double, weight=weight):
        return bytes(pack(weight, packing_for(kind, double, 66, torch.float32))[0].tolist()).hex()

    assert packed("nf4", False) == codes + two + half + "00" * 8
    assert packed("nf4", True) == codes + two + "ff80" + "00" * 10
    assert packed("int8", False, weight * 127) == "7f81" + "00" * 63 + "20" + "00" * 62 + two + "00" * 12
