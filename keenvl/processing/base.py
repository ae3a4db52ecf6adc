"""What every family's processor shares: loading and saving, the chat template, and the way from prompts to tensors."""

import os
import shutil
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
import transformers
from transformers import BatchFeature, ProcessorMixin, TokenizersBackend

from keenvl.bundling import add_code
from keenvl.configuration.conventions import HUB_OPTIONS
from keenvl.processing.answers import Span
from keenvl.processing.chat import MediaItem
from keenvl.processing.checkpoint import Checkpoint
from keenvl.processing.layout import as_list, fill_in, flatten, pair_up
from keenvl.processing.media.limits import DEFAULT_LIMITS, require_positive
from keenvl.processing.options import (
    FIXED_OPTIONS,
    SOURCE_OPTIONS,
    TOKENIZER_OPTIONS,
    Options,
    given,
    route,
    take,
    with_length_defaults,
)
from keenvl.processing.reading import MediaReader
from keenvl.processing.rows import ProcessedMedia, Row, text_inputs
from keenvl.processing.template import RenderedChat, Template
from keenvl.saving import replacing

# `pipeline` and the Auto classes hand a processor the model's arguments too.
MODEL_OPTIONS = frozenset(
    {
        *("attn_implementation", "code_revision", "config", "device_map", "dtype", "experts_implementation"),
        *("kv_cache_dtype", "use_fast"),
        *("max_memory", "offload_folder", "quantization_config", "torch_dtype", "trust_remote_code"),
    }
)


class Processor(MediaReader, ProcessorMixin):
    """Turns conversations, or prompts with their pictures and videos, into a model's inputs.

    Attributes:
        limits: What media to refuse. Assign to it, or pass it to `from_pretrained`.
        context_length: The model's context, in tokens. A prompt's pictures must fit, and its videos are made to.
    """

    # What a family declares, besides what MediaReader asks for.
    video_token: str
    _delimiters: ClassVar[tuple[str, ...]] = ()  # The tokens around pictures and videos.
    _tokenizer_type: ClassVar[type[TokenizersBackend]] = TokenizersBackend
    _template_knows_video = True
    _video_is_text = False  # The published template drops a video, so its marker goes in as text.
    _default_tensor_type: str | None = None

    _saved_class: str | None = None

    def __init__(self, *parts: Any, chat_template: Any, context_length: int | None) -> None:
        super().__init__(*parts, chat_template=chat_template)
        require_positive(context_length=context_length)
        self.chat_template = chat_template or self.tokenizer.chat_template
        self.context_length = context_length
        self.image_token_id = self._token_id(self.image_token)

    @classmethod
    def _load_parts(cls, checkpoint: Checkpoint, options: dict[str, Any]) -> dict[str, Any]:
        """The constructor's arguments that are the family's own. Pops the entries of `options` that it reads."""
        raise NotImplementedError

    @classmethod
    def _tokenizer_for(cls, checkpoint: Checkpoint) -> type[TokenizersBackend]:
        return cls._tokenizer_type

    def _collate(self, rows: list[list[ProcessedMedia]]) -> dict[str, torch.Tensor]:
        raise NotImplementedError

    def _extra_text_inputs(self, ids: list[int], token_types: list[int]) -> dict[str, list[int]]:
        return {}

    @property
    def _label_swaps(self) -> dict[int, int]:
        """For a token that the template writes in an answer, the one that the model is to learn in its place."""
        return {}

    @property
    def _fixed_options(self) -> dict[str, Any]:
        return FIXED_OPTIONS

    @property
    def has_thinking_switch(self) -> bool:
        """Whether `apply_chat_template` takes `enable_thinking`."""
        return bool(self.chat_template) and "enable_thinking" in self._template().variables

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: str | os.PathLike, **kwargs: Any) -> Self:
        """Load from a folder or the Hub. None of the checkpoint's code is run, whatever `trust_remote_code` says.

        Args:
            **kwargs: Hub options (`revision`, `subfolder`, `token`...); `limits`, `context_length` and `chat_template`;
                the tokenizer's options (`padding_side`, `pad_token`...); and picture options to use as defaults
                (`max_pixels`, `size`...).
        """
        checkpoint = Checkpoint(pretrained_model_name_or_path, kwargs)
        options = {key: value for key, value in given(kwargs).items() if key not in HUB_OPTIONS and key[0] != "_"}
        tokenizer_options = {"padding_side": "left", **take(options, TOKENIZER_OPTIONS)}
        tokenizer = options.pop("tokenizer", None)
        if tokenizer is None:
            tokenizer = checkpoint.load_tokenizer(cls._tokenizer_for(checkpoint), **tokenizer_options)
        arguments: dict[str, Any] = {
            "tokenizer": tokenizer,
            "chat_template": checkpoint.chat_template(),
            "context_length": checkpoint.context_length,
        } | cls._load_parts(checkpoint, options)
        processor = cls(**arguments | take(options, arguments))
        tokenizer.chat_template = processor.chat_template
        processor.limits = options.pop("limits", DEFAULT_LIMITS)
        if hasattr(transformers, checkpoint.processor_class or ""):
            processor._saved_class = checkpoint.processor_class
        if unread := sorted(options.keys() - MODEL_OPTIONS):
            warnings.warn(f"{cls.__name__} does not use {', '.join(unread)}.", stacklevel=2)
        return processor

    def to_dict(self) -> dict[str, Any]:
        # A checkpoint that named one of transformers' processors goes on naming it, so that it loads without us.
        return given(super().to_dict()) | given({"processor_class": self._saved_class})

    def save_pretrained(self, save_directory: str | os.PathLike, push_to_hub: bool = False, **kwargs: Any) -> list[str]:
        """After a failure, the folder holds the processor that it held before, or this one."""
        with replacing(save_directory) as change:
            for source in filter(Path.is_file, self._companion_files()):
                shutil.copyfile(source, change.staging / source.name)
            saved = super().save_pretrained(os.fspath(change.staging), **kwargs)
            add_code(change)
        if push_to_hub:
            change.push_to_hub(kwargs)
        return [os.fspath(Path(save_directory, Path(file).relative_to(change.staging))) for file in saved]

    def _companion_files(self) -> list[Path]:
        """Files that transformers would leave behind."""
        vocabulary = getattr(self.tokenizer, "vocab_file", None)
        return [Path(vocabulary)] if vocabulary else []

    def __call__(
        self, images: Any = None, text: str | Sequence[str] | None = None, videos: Any = None, **kwargs: Any
    ) -> BatchFeature:
        """Process rendered prompts, in which each picture or video is a marker.

        Args:
            images: Anything that `load_pages` reads, as one list in prompt order or as one list a row.
            text: One prompt or a batch.
            videos: Anything that `load_video` reads, laid out likewise.
            **kwargs: Options for text, pictures and videos. One that nothing reads is a TypeError.
        """
        options = self._route(kwargs)
        if text is None:
            media = [MediaItem("image", source) for source in flatten(as_list("image", images))]
            media += [MediaItem("video", source) for source in as_list("video", videos)]
            if not media:
                raise ValueError("Give `text`, `images` or `videos`.")
            markers = "".join(self._marker(item.kind) for item in media)
            rows = self._read_rows([markers], [media], options, must_fit=0)  # These pictures are not one prompt's.
            return BatchFeature(self._collate([rows[0].media]), tensor_type=options.text.get("return_tensors"))
        prompts = [text] if isinstance(text, str) else text
        if not isinstance(prompts, list | tuple) or not prompts or not all(isinstance(row, str) for row in prompts):
            raise TypeError("`text` must be a string or a list of strings. Conversations go to `apply_chat_template`.")
        rows = self._read_rows(prompts, pair_up(list(map(self._marker_kinds, prompts)), images, videos), options)
        return self._as_inputs(rows, options)

    def apply_chat_template(
        self,
        conversation: Any,
        chat_template: str | None = None,
        *,
        tokenize: bool = False,
        return_dict: bool = False,
        return_assistant_tokens_mask: bool = False,
        return_tensors: str | None = "auto",
        sanitize_control_tokens: bool | None = None,
        processor_kwargs: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> Any:
        """Render one conversation or a batch, and with `tokenize=True` also read its media and process it.

        Args:
            sanitize_control_tokens: Unless this is False, a control token typed into a message stays text.
            **kwargs: `add_generation_prompt`, `continue_final_message`, `tools`, the template's own variables (such as
                `enable_thinking`), and the options of `__call__`, which may also come in `processor_kwargs`.
        """
        template = self._template(chat_template, escapes=sanitize_control_tokens is not False)
        if kwargs.pop("load_audio_from_video", False):  # `transformers serve` asks for this with every video.
            warnings.warn("This model takes no audio, so a video's sound is not read.", stacklevel=2)
        variables, call_kwargs = template.split_arguments(given(kwargs))
        call_kwargs |= processor_kwargs or {}
        if return_tensors != "auto":
            call_kwargs["return_tensors"] = return_tensors
        images, videos = call_kwargs.pop("images", None), call_kwargs.pop("videos", None)
        options = self._route(call_kwargs)

        chats, is_batched = template.render(conversation, variables, tokenize and return_assistant_tokens_mask)
        if not tokenize:
            return [chat.prompt for chat in chats] if is_batched else chats[0].prompt

        rows = self._read_chats(chats, images, videos, options)
        inputs = self._as_inputs(
            rows, options, [chat.answers for chat in chats] if return_assistant_tokens_mask else None
        )
        return inputs if return_dict else inputs["input_ids"]

    def _template(self, name: str | None = None, escapes: bool = True) -> Template:
        stand_in = None if self._template_knows_video else (self._marker("image"), self._marker("video"))
        protected = (*self._markers, *self._delimiters) if escapes else None
        video_text = self._marker("video") if self._video_is_text else None
        return Template(self._resolve_chat_template(name), self.tokenizer, protected, stand_in, video_text)

    def _read_chats(
        self, chats: list[RenderedChat], images: Any, videos: Any, options: Options, must_fit: int | None = None
    ) -> list[Row]:
        for chat in chats:
            if (written := self._marker_kinds(chat.prompt)) != (kinds := [item.kind for item in chat.media]):
                raise ValueError(
                    f"The conversation holds {kinds}, but the chat template wrote markers for {written}. "
                    "Most templates take pictures and videos only in user messages."
                )
        prompts = [chat.prompt for chat in chats]
        options.text.setdefault("add_special_tokens", not prompts[0].startswith(self.tokenizer.bos_token or "\0"))
        return self._read_rows(prompts, fill_in([chat.media for chat in chats], images, videos), options, must_fit)

    def _route(self, kwargs: Mapping[str, Any]) -> Options:
        known = self._image_options | SOURCE_OPTIONS, self._video_options | SOURCE_OPTIONS
        options = route(kwargs, *known, self._fixed_options, self._is_strict)
        options.text.update(with_length_defaults(options.text, self.tokenizer.init_kwargs))
        if "return_tensors" not in kwargs:
            options.text.setdefault("return_tensors", self._default_tensor_type)
        options.text.setdefault("return_mm_token_type_ids", self.return_mm_token_type_ids)
        return options

    def _token_id(self, token: str) -> int:
        if (found := self.tokenizer.backend_tokenizer.token_to_id(token)) is None:
            raise ValueError(f"The tokenizer lacks {token}, which {type(self).__name__} needs.")
        return found

    @property
    def _placeholder_ids(self) -> set[int]:
        return {self.image_token_id, getattr(self, "video_token_id", self.image_token_id)}

    def _text_inputs(self, rows: list[Row], options: Options, answers: list[list[Span]] | None) -> dict[str, Any]:
        return text_inputs(self.tokenizer, rows, self._placeholder_ids, options.text, self._extra_text_inputs, answers)

    def _as_inputs(self, rows: list[Row], options: Options, answers: list[list[Span]] | None = None) -> BatchFeature:
        data = self._text_inputs(rows, options, answers)
        if any(row.media for row in rows):
            data |= self._collate([row.media for row in rows])
        return BatchFeature(data, tensor_type=options.text.get("return_tensors"))
