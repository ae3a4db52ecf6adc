"""Routes a call's keyword arguments to text, pictures and videos, and refuses those that nothing would read."""

import math
import warnings
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

TEXT_OPTIONS = frozenset(
    {
        "add_special_tokens",
        "max_length",
        "pad_to_multiple_of",
        "padding",
        "padding_side",
        "return_attention_mask",
        "return_length",
        "return_mm_token_type_ids",
        "return_offsets_mapping",
        "return_special_tokens_mask",
        "return_tensors",
        "return_token_type_ids",
        "truncation",
    }
)
LENGTH_OPTIONS = ("max_length", "padding", "truncation")
TOKENIZER_OPTIONS = frozenset(  # For `from_pretrained`.
    {
        *(f"{name}_token" for name in ("bos", "cls", "eos", "mask", "pad", "sep", "unk")),
        *("add_bos_token", "add_eos_token", "add_prefix_space", "additional_special_tokens", "errors", "legacy"),
        *("clean_up_tokenization_spaces", "extra_special_tokens", "fix_mistral_regex", "model_input_names"),
        *("model_max_length", "padding_side", "split_special_tokens", "truncation_side"),
        *LENGTH_OPTIONS,
    }
)
VALUE_OPTIONS = frozenset({"do_normalize", "do_rescale", "image_mean", "image_std", "rescale_factor"})
PIXEL_OPTIONS = VALUE_OPTIONS | {"do_resize", "resample", "size"}
# These describe a call's own pictures and videos, so a processor keeps no default for them.
SOURCE_OPTIONS = frozenset({"input_data_format", "resized_height", "resized_width"})
# In transformers these change how the work is done, or do what the loaders always do.
INERT_OPTIONS = frozenset({"device", "disable_grouping", "do_convert_rgb", "verbose"})
FIXED_OPTIONS = {"data_format": "channels_first", "do_center_crop": False, "do_pad": True, "return_metadata": False}
FRAME_OPTIONS = frozenset({"do_sample_frames", "fps", "max_frames", "min_frames", "num_frames", "video_metadata"})


@dataclass(frozen=True)
class Options:
    text: dict[str, Any]
    image: dict[str, Any]
    video: dict[str, Any]


def route(
    kwargs: Mapping[str, Any],
    image_options: frozenset[str],
    video_options: frozenset[str],
    fixed: Mapping[str, Any],
    is_strict: bool = True,
) -> Options:
    """As in transformers, a plain keyword goes to every modality that knows it, and `images_kwargs` to one.

    Args:
        fixed: Settings that a call may restate, and not change.
    """
    known = {"text_kwargs": TEXT_OPTIONS, "images_kwargs": image_options, "videos_kwargs": video_options}
    # `audio_kwargs` say nothing of a call without sound, and sentence-transformers passes them to every processor.
    spent = {"common_kwargs": None, "audio_kwargs": None}
    plain = _effective({**(kwargs.get("common_kwargs") or {}), **kwargs, **spent}, fixed)
    groups = {name: _effective(plain.pop(name, {}), fixed) for name in known}
    check_known(plain, TEXT_OPTIONS | image_options | video_options, "this processor", is_strict)
    groups = {name: check_known(group, known[name], f"`{name}`", is_strict) for name, group in groups.items()}
    return Options(*({key: plain[key] for key in plain.keys() & known[name]} | groups[name] for name in known))


def with_length_defaults(text: Mapping[str, Any], tokenizer_settings: Mapping[str, Any]) -> dict[str, Any]:
    """A call's text options over those that its tokenizer was made with, read as a tokenizer reads them."""
    defaults = given(take(dict(tokenizer_settings), LENGTH_OPTIONS))
    if defaults.keys() == {"max_length"}:  # Saving a tokenizer leaves this behind from whatever call came last.
        defaults = {}
    options = defaults | dict(text)
    if "max_length" in options and options.get("padding", False) is False:
        options.setdefault("truncation", True)
    is_cut = options.get("truncation", False) not in (False, "do_not_truncate")
    if "max_length" in text and not is_cut and options.get("padding") != "max_length":
        warnings.warn('`max_length` has no effect without `truncation=True` or `padding="max_length"`.', stacklevel=2)
    return options


def _effective(options: Mapping[str, Any], fixed: Mapping[str, Any]) -> dict[str, Any]:
    effective = given(options)
    take(effective, INERT_OPTIONS)
    for name, value in take(effective, fixed).items():
        if value != fixed[name]:
            raise ValueError(f"This processor works only with `{name}={fixed[name]!r}`, not {value!r}.")
    return effective


def given(options: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in options.items() if value is not None}


def check_known(
    options: Mapping[str, Any], known: Collection[str], reader: str, is_strict: bool = True
) -> dict[str, Any]:
    """The known options. Any other is an error, or else gives a warning."""
    if unknown := sorted(options.keys() - set(known)):
        if is_strict:
            raise TypeError(f"{', '.join(unknown)}: not an option of {reader}, which takes {', '.join(sorted(known))}.")
        warnings.warn(f"{', '.join(unknown)}: not an option of {reader}, and so ignored.", stacklevel=1)
    return take(dict(options), [name for name in options if name in known])


def take(options: dict[str, Any], keys: Iterable[str]) -> dict[str, Any]:
    """Pop those of `keys` that are there."""
    return {key: options.pop(key) for key in keys if key in options}


def build(processor_type: Any, settings: Mapping[str, Any]) -> Any:
    """One of transformers' image or video processors, from those of a checkpoint's settings that it knows."""
    for name in given(settings).keys() & {"image_mean", "image_std", "rescale_factor"}:
        values = settings[name] if isinstance(settings[name], list | tuple) else [settings[name]]
        if not all(isinstance(value, Real) and math.isfinite(value) for value in values):
            raise ValueError(f"The setting `{name}` must hold finite numbers, not {settings[name]!r}.")
    known = processor_type.valid_kwargs.__annotations__
    return processor_type(**{key: value for key, value in given(settings).items() if key in known})
