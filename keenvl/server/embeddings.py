"""`/v1/embeddings`."""

import base64
from typing import Annotated, Any, Literal

import torch.nn.functional as F
from pydantic import BeforeValidator, Field, StrictStr
from torch import Tensor

from keenvl.server.completions import as_batch
from keenvl.server.conversation import Conversation, Message, for_template
from keenvl.server.fields import Count, Fields, Length, Sampling
from keenvl.server.generation import Generation
from keenvl.server.limits import MAX_CHOICES
from keenvl.server.prompts import RawPrompt
from keenvl.server.service import Job

# Whatever the checkpoint's own generation config says.
_GREEDY = '{"do_sample": false, "num_beams": 1, "guidance_scale": 1}'


class EmbeddingRequest(Fields):
    """A text is a user's turn, as the embedding models were trained. Token ids are taken as they are."""

    without_effect = frozenset({"user"})

    model: str | None = None
    input: (
        Annotated[list[Annotated[StrictStr, Field(min_length=1)] | list[Count]], BeforeValidator(as_batch)] | None
    ) = None
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Length | None = None
    # vLLM's, for pictures and video
    messages: Annotated[list[Message], Field(min_length=1)] | None = None
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    instruction: str | None = None  # the system message

    def job(self) -> Job:
        if (self.input is None) == (self.messages is None):
            raise ValueError("Give either input or messages.")
        if len(inputs := self.input or []) > MAX_CHOICES:
            raise ValueError(f"There are {len(inputs)} inputs, and the limit is {MAX_CHOICES}.")
        if self.instruction is not None and not all(isinstance(it, str) for it in inputs):
            raise ValueError("An instruction cannot be added to token ids.")
        prompts = [self._prompt(self.messages)] if self.messages else list(map(self._of_input, inputs))
        sampling = Sampling.model_validate({"model": self.model, "generation_config": _GREEDY})
        return Job(sampling, prompts, 1, 1, None, embeds=True, dimensions=self.dimensions)

    def _of_input(self, given: str | list[int]) -> RawPrompt:
        return (
            self._prompt([Message.model_validate({"role": "user", "content": given})])
            if isinstance(given, str)
            else given
        )

    def _prompt(self, messages: list[Message]) -> RawPrompt:
        system = (
            []
            if self.instruction is None
            else [Message.model_validate({"role": "system", "content": self.instruction})]
        )
        return Conversation(for_template([*system, *messages]), [], self.chat_template_kwargs)

    async def whole(self, generation: Generation) -> dict[str, Any]:
        await generation.whole()
        vectors = [(await answer).embedding for answer in generation.prompts]
        data = [
            {"object": "embedding", "index": index, "embedding": self._written(it)} for index, it in enumerate(vectors)
        ]
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), generation.usage.prompt)
        return {"object": "list", "model": generation.model, "data": data, "usage": usage}

    def _written(self, vector: Tensor | None) -> list[float] | str:
        assert vector is not None
        if self.dimensions is not None:
            vector = F.normalize(vector[: self.dimensions], dim=0)
        if self.encoding_format == "base64":
            return base64.b64encode(vector.numpy().astype("<f4").tobytes()).decode()
        return vector.tolist()
