"""Reading GGUF files, and measuring how far llama.cpp is from transformers."""

import gguf
import torch

from keenvl.export.llama_server import serve

TOLERANCE = 1e-2
# Well past the tiny models' sliding window.
PROMPT = torch.randint(260, 380, (40,), generator=torch.Generator().manual_seed(0)).tolist()
PREFIXES = (1, 5, 20, 40)


def read_metadata(path):
    return {key: field.contents() for key, field in gguf.GGUFReader(path).fields.items()}


def read_tensors(path):
    return {
        tensor.name: torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
        for tensor in gguf.GGUFReader(path).tensors
    }


def read_types(path):
    return {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}


def rewrite(source, target, changes=None):
    """Copy a GGUF file with its tensors decoded to float32, and those named in `changes` passed through a function."""
    fields = gguf.GGUFReader(source).fields
    writer = gguf.GGUFWriter(target, fields.pop("general.architecture").contents())
    for key, field in fields.items():
        if not key.startswith("GGUF."):
            writer.add_key_value(key, field.contents(), field.types[0])
    tensors = read_tensors(source)
    for name, change in (changes or {}).items():
        tensors[name] = change(tensors[name])
    for name, tensor in tensors.items():
        writer.add_tensor(name, tensor.contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target


def distance(actual, logits):
    """The largest difference in log-probability, over the tokens that the file has."""
    return (actual - logits[..., : actual.shape[-1]].log_softmax(-1)).abs().max().item()


@torch.no_grad()
def text_distance(model, path):
    with serve(path) as server:
        actual = torch.stack([server.log_probabilities(PROMPT[:length]) for length in PREFIXES])
    logits = model(input_ids=torch.tensor([PROMPT])).logits[0]
    return distance(actual, logits[[length - 1 for length in PREFIXES]])
