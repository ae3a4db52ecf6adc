"""What build 9222 cannot run, checked by computing from the file as llama.cpp's graphs do."""

import pytest
import torch
from torch.nn import functional

from .comparison import read_metadata, read_tensors, read_types
from .media import picture


def _rms(states):
    return functional.rms_norm(states, states.shape[-1:], eps=1e-6)


@torch.no_grad()
def test_unified_picture_embeddings(tiny, exported):
    checkpoint, tensors = tiny("gemma4_unified"), read_tensors(exported("gemma4_unified").mmproj)
    image = picture(18, 12)
    inputs = checkpoint.image_processor(image, do_resize=False, return_tensors="pt")
    expected = checkpoint.model.model.embed_vision(inputs.pixel_values, inputs.image_position_ids).pooler_output[0, :6]

    def norm(number, states):
        weight, bias = (tensors[f"v.patch_norm.{number}.{part}"] for part in ("weight", "bias"))
        return functional.layer_norm(states, weight.shape, weight, bias)

    pixels = torch.tensor(bytearray(image.tobytes())).reshape(12, 18, 3).permute(2, 0, 1) / 255
    patches = functional.unfold(pixels, 6, stride=6).T
    states = norm(2, functional.linear(norm(1, patches), tensors["v.patch_embd.weight"], tensors["v.patch_embd.bias"]))
    by_column, by_row = tensors["v.position_embd.weight"]
    states = norm(3, states + by_column[torch.arange(6) % 3] + by_row[torch.arange(6) // 3])
    torch.testing.assert_close(_rms(states) @ tensors["mm.input_projection.weight"].T, expected, atol=1e-4, rtol=0)


@torch.no_grad()
def test_unified_sound_embeddings(tiny, exported):
    frames, tensors = torch.randn(5, 640), read_tensors(exported("gemma4_unified").mmproj)
    expected = tiny("gemma4_unified").model.model.embed_audio(frames)
    torch.testing.assert_close(_rms(frames) @ tensors["mm.a.input_projection.weight"].T, expected)


def test_unified_metadata(tiny, exported):
    result = exported("gemma4_unified")
    towers = read_metadata(result.mmproj)
    assert (towers["clip.vision.projector_type"], towers["clip.audio.projector_type"]) == ("gemma4uv", "gemma4ua")
    assert (towers["clip.vision.embedding_length"], towers["clip.audio.embedding_length"]) == (32, 640)
    assert towers["clip.vision.block_count"] == towers["clip.audio.block_count"] == 0
    suppressed = tiny("gemma4_unified").model.generation_config.suppress_tokens
    assert read_metadata(result.model)["tokenizer.ggml.suppress_tokens"] == suppressed
    assert "later than build 9222" in result.notes[0]


@pytest.mark.parametrize("variant", ["gemma4_assistant", "gemma4_unified_assistant"])
def test_assistant(tiny, exported, variant):
    model, result = tiny(variant).model, exported(variant)
    metadata, tensors = read_metadata(result.model), read_tensors(result.model)
    assert metadata["general.architecture"] == "gemma4-assistant"
    assert metadata["gemma4-assistant.embedding_length_out"] == 96
    assert metadata["gemma4-assistant.nextn_predict_layers"] == 3
    assert torch.equal(tensors["nextn.pre_projection.weight"], model.pre_projection.weight)
    assert torch.equal(tensors["nextn.post_projection.weight"], model.post_projection.weight)
    assert {name for name in tensors if not name.startswith(("blk.", "nextn."))} == {
        *("token_embd.weight", "output_norm.weight", "rope_freqs.weight")
    }
    assert result.command.endswith(f"--model-draft {result.model}")


def test_gemma3n_audio_holds_every_tensor_unchanged(tiny, exported):
    model, result = tiny("gemma3n").model.model, exported("gemma3n")
    written = [tensor for name, tensor in read_tensors(result.mmproj).items() if name.startswith(("a.", "mm.a."))]
    originals = [*model.audio_tower.state_dict().values(), *model.embed_audio.state_dict().values()]
    assert sorted(tensor.numpy().tobytes() for tensor in written) == sorted(t.numpy().tobytes() for t in originals)
    assert read_metadata(result.mmproj)["clip.audio.projector_type"] == "gemma3na"
    assert "does not run it" in result.notes[0]


def test_nvfp4_values_are_unchanged(tiny, exported):
    path, layer = exported("gemma4_nvfp4").model, tiny("gemma4_nvfp4").model.model.language_model.layers[1]
    tensors = read_tensors(path)
    gate, up = layer.experts.gate_up_proj.chunk(2, dim=1)
    down = layer.experts.down_proj * layer.router.per_expert_scale[:, None, None]
    for projection, expected in {"gate": gate, "up": up, "down": down}.items():
        name = f"blk.1.ffn_{projection}_exps"
        assert read_types(path)[f"{name}.weight"] == "NVFP4"
        actual = tensors[f"{name}.weight"] * tensors[f"{name}.scale"][:, None, None]
        torch.testing.assert_close(actual, expected, atol=0, rtol=1e-6)
