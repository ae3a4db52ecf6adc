"""One request of a continuous batch."""

from dataclasses import dataclass, field
from random import Random
from typing import Any

from torch import Tensor
from transformers.generation.continuous_batching.requests import GenerationOutput


@dataclass(eq=False)
class Request:
    output: GenerationOutput  # filled in as the tokens reach the host
    prompt: Any = None  # in the model's own form, until it is prefilled
    limit: int = 0  # of new tokens
    first_position: int = 0  # of the first new token
    random: Random = field(default_factory=Random)  # gives each draw its seed

    # The device runs ahead of `output`.
    sampled: int = 0
    last_token: Tensor = field(init=False)

    # Only when a logits processor looks at what came before.
    processors: list[Any] = field(default_factory=list)
    history: Tensor = field(init=False)

    @property
    def prompt_length(self) -> int:
        return len(self.output.prompt_ids)

    @property
    def capacity(self) -> int:
        """The most columns that its cache will need."""
        return self.prompt_length + self.limit

    @property
    def column(self) -> int:
        """Where `last_token` goes in the cache."""
        return self.prompt_length + self.sampled - 1

    @property
    def position(self) -> int:
        return self.first_position + self.sampled - 1
