"""EmbeddingGemma: a bidirectional Gemma 3, with the pooling and Dense modules of sentence-transformers."""

from gguf import PoolingType

from ..checkpoint import Checkpoint
from ..declaration import Architecture, Entry, Plan, Precision, require, require_settings
from ..files import Repository
from ..lazy import LazyTensor
from .decoder import text_model
from .gemma import SANDWICH, gemma3_metadata, shift_norms

_POOLING = {"mean": PoolingType.MEAN, "cls": PoolingType.CLS, "lasttoken": PoolingType.LAST}


def _modules(files: Repository, kind: str) -> list[str]:
    """The folders of the sentence-transformers modules of one kind."""
    modules = [(module["type"].rpartition(".")[2], module["path"]) for module in files.json("modules.json", list)]
    for found, _ in modules:
        require("the sentence-transformers module", found, "Transformer", "Pooling", "Dense", "Normalize")
    return [path for found, path in modules if found == kind]


def pooling_mode(files: Repository) -> str:
    folders = _modules(files, "Pooling")
    if not folders:
        return "mean"  # What sentence-transformers gives a bare encoder.
    settings = files.json(f"{folders[0]}/config.json")
    require("include_prompt", settings.get("include_prompt", True), True)
    # Older files have a flag for each mode, such as pooling_mode_mean_tokens.
    flags = [key.split("_")[2] for key, value in settings.items() if key.startswith("pooling_mode_") and value]
    if settings.get("pooling_mode_mean_sqrt_len_tokens"):
        flags.append("sqrt_len")
    mode = settings.get("pooling_mode") or "+".join(flags)
    require("pooling_mode", mode, *_POOLING)
    return mode


def read_dense_layers(files: Repository) -> list[LazyTensor]:
    weights = []
    for folder in _modules(files, "Dense"):
        activation = files.json(f"{folder}/config.json").get("activation_function", "Tanh")
        require(f"{folder}'s activation_function", activation.rpartition(".")[2], "Identity")
        tensors = files.tensors(f"{folder}/model.safetensors")
        require(f"{folder}'s tensors", sorted(tensors), ["linear.weight"])
        weights.append(tensors["linear.weight"])
    return weights


def _text(checkpoint: Checkpoint) -> Plan:
    config = checkpoint.config
    require_settings(config, use_bidirectional_attention=True)
    shift_norms(checkpoint)
    metadata = gemma3_metadata(config, layers_in_27b=None) | {
        # transformers holds the reach to each side, and llama.cpp takes the whole width.
        "attention.sliding_window": 2 * config.sliding_window,
        "pooling_type": int(_POOLING[pooling_mode(checkpoint.source)]),
    }
    dense = read_dense_layers(checkpoint.source)
    if dense:
        inner, width = len(dense[0]), config.hidden_size
        require("the Dense modules' shapes", [weight.shape for weight in dense], [(inner, width), (width, inner)])
    for number, weight in enumerate(dense, start=2):
        metadata |= {f"dense_{number}_feat_in": weight.shape[1], f"dense_{number}_feat_out": weight.shape[0]}
    tensors = {f"dense_{number}.weight": Entry(weight, Precision.ANY) for number, weight in enumerate(dense, start=2)}
    return text_model(checkpoint, "gemma-embedding", SANDWICH, metadata, trim_to_tokenizer=True) | Plan({}, tensors)


EMBEDDING_GEMMA = Architecture(
    "Gemma3TextModel", _text, renames={r"^model\.": ""}, model_flags=("--embeddings", "--model"), chats=False
)
