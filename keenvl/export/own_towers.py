"""Tower weights as keenvl's own classes hold them, for the adapters that were trained on those classes.

Their decoders have stock transformers' names, but their towers do not, and they fuse some matrices.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from .lazy import LazyTensor, concatenate


@contextmanager
def own_tower_names(weights: dict[str, LazyTensor], own_class: Any, settings: dict[str, Any]) -> Iterator[list[str]]:
    """Add each weight under keenvl's name too, for a while. What changes there is carried back to stock's names."""
    if own_class is None:
        yield []
        return
    with torch.device("meta"):
        model = own_class(own_class.config_class.from_dict(settings))
    layout = getattr(model, model.layout_names[0])
    added: dict[str, tuple[LazyTensor, list[str]]] = {}
    for name, parameter in model.named_parameters():
        parts = [stored.name for stored in layout(name, parameter)]
        if name not in weights and all(part in weights for part in parts):
            weights[name] = _with_row_shape(concatenate([weights[part] for part in parts]), parameter.shape[1:])
            added[name] = weights[name], parts

    yield list(added)

    for name, (original, parts) in added.items():
        if (changed := weights.pop(name)) is not original:
            for index, part in enumerate(parts):
                rows = len(weights[part])
                weights[part] = _with_row_shape(changed.skip(index * rows).first(rows), weights[part].shape[1:])


def _with_row_shape(tensor: LazyTensor, shape: tuple[int, ...]) -> LazyTensor:
    return tensor.map_rows(lambda rows: rows.reshape(len(rows), *shape))
