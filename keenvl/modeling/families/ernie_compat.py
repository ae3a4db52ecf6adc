"""The calls that scripts written for Baidu's own model class make."""

from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin


class BaiduScripts(GenerationMixin):
    def add_image_preprocess(self, processor: object) -> None:
        """Nothing to do. Baidu's model normalises pixels itself, and our processor has already."""

    def generate(self, inputs: Tensor | None = None, *args: Any, **kwargs: Any) -> Any:
        """Also takes the ids twice, as `inputs` and as `input_ids`."""
        ids = None if inputs is None else kwargs.pop("input_ids", None)
        if inputs is not None and ids is not None and not torch.equal(inputs.cpu(), ids.cpu()):
            raise ValueError("generate was given both inputs and input_ids, and they differ.")
        return super().generate(inputs, *args, **kwargs)
