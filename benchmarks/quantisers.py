"""Quantising a checkpoint's decoder with other libraries, by rounding to nearest. The tests' oracle too.

Each quantiser takes a float32 matrix. It returns the tensors that its library would store, by what follows the module's
name, and the matrix that the library reads back from them. They need the `dev` extra.
"""

import json
import re
import shutil
import sys
import zlib
from collections.abc import Callable
from functools import cache, partial
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

Quantised = tuple[dict[str, Tensor], Tensor]


class Quantiser(NamedTuple):
    settings: dict[str, Any]  # for config.json
    quantise: Callable[[Tensor], Quantised]


def _compress(format: str, weights: dict[str, Any], matrix: Tensor) -> Quantised:
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization import QuantizationScheme
    from compressed_tensors.quantization.lifecycle.forward import dequantize
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme, (height, width) = QuantizationScheme(targets=["Linear"], weights=weights), matrix.shape
    whole = height if weights["strategy"] == "tensor" else 1, weights.get("group_size") or width
    rows, columns = weights.get("block_structure") or whole
    padded = nn.functional.pad(matrix, (0, -width % columns, 0, -height % rows))
    blocks = padded.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
    state = {"weight": matrix}
    if is_nvfp4 := "nvfp4" in format:
        state["weight_global_scale"] = generate_gparam(matrix.min(), matrix.max())
    ends = blocks.amin((1, 3)), blocks.amax((1, 3))
    scale, state["weight_zero_point"] = calculate_qparams(*ends, scheme.weights, state.get("weight_global_scale"))
    state["weight_scale"] = scale.flatten() if weights["strategy"] == "tensor" else scale
    compressor = BaseCompressor.get_value_from_registry(format)
    stored = compressor.compress(state, scheme)
    if not is_nvfp4:
        return stored, compressor.decompress(stored, scheme)["weight"]
    levels = unpack_fp4_from_uint8(stored["weight_packed"], height, width, torch.float32)  # `decompress` gives bf16
    scales = {"scale": stored["weight_scale"].float(), "global_scale": stored["weight_global_scale"]}
    return stored | {"input_global_scale": torch.ones(1)}, dequantize(levels, args=scheme.weights, **scales)


def compressed(format: str, bits: int, strategy: str, **weights: Any) -> Quantiser:
    kind = "int" if format in ("pack-quantized", "int-quantized") else "float"
    weights |= {"num_bits": bits, "type": kind, "strategy": strategy}
    if "nvfp4" in format:
        weights["scale_dtype"] = "torch.float8_e4m3fn"
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    settings = {"quant_method": "compressed-tensors", "format": format, "config_groups": groups}
    return Quantiser(settings, partial(_compress, format, weights))


def nvfp4() -> Quantiser:
    return compressed("nvfp4-pack-quantized", 4, "tensor_group", group_size=16)


def block_fp8(size: int) -> Quantiser:
    def quantise(matrix: Tensor) -> Quantised:
        from compressed_tensors.entrypoints.convert.converters import FP8BlockDequantizer

        made = compressed("float-quantized", 8, "block", block_structure=[size, size]).quantise(matrix)[0]
        stored = {"weight": made["weight"], "weight_scale_inv": made["weight_scale"]}
        reader = FP8BlockDequantizer(weight_block_size=(size, size), dtype=torch.float32)
        return stored, reader.process({f"layer.{name}": tensor for name, tensor in stored.items()})["layer.weight"]

    return Quantiser({"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [size, size]}, quantise)


def modelopt() -> Quantiser:
    """compressed-tensors makes the codes, and its converter of ModelOpt's checkpoints vouches for the rest."""

    def quantise(matrix: Tensor) -> Quantised:
        from compressed_tensors.entrypoints.convert.converters import ModelOptNvfp4Converter

        made, restored = nvfp4().quantise(matrix)
        stored = {
            "weight": made["weight_packed"],
            "weight_scale": made["weight_scale"],
            "input_scale": torch.tensor(1.0),
        }
        stored["weight_scale_2"] = 1 / made["weight_global_scale"][0]
        back = ModelOptNvfp4Converter(targets=["layer"]).process({f"layer.{name}": it for name, it in stored.items()})
        for name in ("weight_packed", "weight_scale", "weight_global_scale"):
            torch.testing.assert_close(back[f"layer.{name}"].float().flatten(), made[name].float().flatten())
        return stored, restored

    return Quantiser({"quant_method": "modelopt", "quant_algo": "NVFP4"}, quantise)


def _grid(matrix: Tensor, bits: int, group: int, symmetric: bool) -> tuple[Tensor, Tensor]:
    """Each group's scale, in float16's precision, and its zero point."""
    groups, most = matrix.unflatten(1, (-1, group)), 2**bits - 1
    high = groups.abs().amax(2) if symmetric else groups.amax(2).clamp(min=0)
    low = -high if symmetric else groups.amin(2).clamp(max=0)
    scales = ((high - low) / most).clamp(min=1e-6).half().float()
    return scales, torch.full_like(scales, 2 ** (bits - 1)) if symmetric else (-low / scales).round().clamp(1, most)


def _linear(matrix: Tensor) -> nn.Linear:
    layer = nn.Linear(matrix.shape[1], len(matrix), bias=False, device="meta")
    layer.weight = nn.Parameter(matrix, requires_grad=False)
    return layer


@cache
def _open_auto_round() -> None:
    """Let its packers be imported without its packages' own code, which patches transformers for the whole process."""
    for name in ("auto_round", "auto_round.utils", "auto_round.export", "auto_round.export.export_to_awq"):
        sys.modules[name] = module_from_spec(find_spec(name))
    sys.modules["auto_round.utils"].get_packing_device = torch.device


def awq(group: int) -> Quantiser:
    def quantise(matrix: Tensor) -> Quantised:
        _open_auto_round()
        from auto_round.export.export_to_awq.utils import WQLinear_GEMM, dequantize_gemm

        scales, zeros = (it.T.contiguous() for it in _grid(matrix, 4, group, symmetric=False))
        layer = WQLinear_GEMM.from_linear(_linear(matrix), 4, group, scales=scales, zeros=zeros, device="cpu")
        return layer.state_dict(), dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, group).T

    return Quantiser({"quant_method": "awq", "bits": 4, "group_size": group, "version": "gemm"}, quantise)


def gptq(bits: int, group: int, symmetric: bool, act_order: bool) -> Quantiser:
    def quantise(matrix: Tensor) -> Quantised:
        _open_auto_round()
        from auto_round_extension.torch.qlinear_torch_zp import QuantLinear

        height, width = matrix.shape
        order = torch.randperm(width) if act_order else torch.arange(width)
        scales, zeros = _grid(matrix[:, order], bits, group, symmetric)
        groups, plain = order.argsort() // group, torch.arange(width) // group
        codes = (matrix / scales[:, groups] + zeros[:, groups]).round().clamp(0, 2**bits - 1)
        # The packer takes no order, so it is given the weights that have these codes without one. With an order,
        # the layer runs only if it has no more outputs than inputs, so a tall matrix is several layers.
        in_order, parts, restored = (codes - zeros[:, plain]) * scales[:, plain], [], []
        for rows in torch.arange(height).split(width):
            layer = QuantLinear(bits, group, width, len(rows), bias=False, g_idx=True)
            layer.pack(_linear(in_order[rows]), scales[rows], zeros[rows], device="cpu")
            layer.g_idx = groups.int()
            parts.append(layer.state_dict())
            restored.append(layer.float()(torch.eye(width)).T)
        stored = {name: torch.cat([part[name] for part in parts], dim=1) for name in ("qweight", "qzeros", "scales")}
        return stored | {"g_idx": groups.int()}, torch.cat(restored)

    settings = {"quant_method": "gptq", "bits": bits, "group_size": group, "sym": symmetric, "desc_act": act_order}
    return Quantiser(settings, quantise)


def bitsandbytes(kind: str, double: bool, storage: torch.dtype = torch.uint8) -> Quantiser:
    def quantise(matrix: Tensor) -> Quantised:
        from bitsandbytes.functional import dequantize_4bit, quantize_4bit

        codes, state = quantize_4bit(matrix, quant_type=kind, compress_statistics=double, quant_storage=storage)
        stored = {f"weight.{name}": tensor for name, tensor in state.as_dict(packed=True).items()}
        return stored | {"weight": codes}, dequantize_4bit(codes, state)

    settings = {"load_in_4bit": True, "bnb_4bit_quant_type": kind, "bnb_4bit_use_double_quant": double}
    return Quantiser(settings | {"quant_method": "bitsandbytes"}, quantise)


def write(source: Path, target: Path, tensors: dict[str, Tensor], settings: dict[str, Any] | None) -> Path:
    """A copy of the checkpoint `source`, with other tensors."""
    shutil.copytree(source, target, ignore=shutil.ignore_patterns("*.safetensors", "onnx"))
    config = json.loads((source / "config.json").read_text())
    (target / "config.json").write_text(json.dumps(config | ({"quantization_config": settings} if settings else {})))
    save_file({name: it.contiguous().clone() for name, it in tensors.items()}, target / "model.safetensors")
    return target


def is_decoder_matrix(name: str) -> bool:
    return bool(re.search(r"\.layers\.\d+\..*_proj(_\w+)?\.weight$", name)) and not re.search(
        "vision_model|_tower", name
    )


def quantise_checkpoint(
    source: Path, quantiser_for: Callable[[str], Quantiser | None]
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The tensors to store, and their dequantised twins."""
    stored, twins = {}, load_file(source / "model.safetensors")
    for name, matrix in twins.items():
        if (quantiser := quantiser_for(name)) is None:
            stored[name] = matrix
            continue
        with torch.random.fork_rng([]):  # a gate and its partner see the same inputs, and so get the same act-order
            torch.manual_seed(zlib.crc32(name.replace("up_proj", "gate_proj").encode()))
            parts, twins[name] = quantiser.quantise(matrix.float())
        stored |= {name.removesuffix("weight") + suffix: tensor for suffix, tensor in parts.items()}
    return stored, twins
