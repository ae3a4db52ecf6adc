"""Saving a config in the form in which it was read."""

import copy
from pathlib import Path
from typing import Any, ClassVar

import transformers
from transformers import PreTrainedConfig

# Older spellings. Writing the new name beside one of these would leave two values that disagree.
_SUPERSEDED = {"rope_parameters": ("rope_scaling", "rope_theta")}
_RENAMED = {"dtype": "torch_dtype"}
_NOT_SETTINGS = ("_name_or_path", "architectures", "transformers_version")


def _with_changes(read: dict[str, Any], before: dict[str, Any], now: dict[str, Any]) -> dict[str, Any]:
    """`read`, with the differences between `before` and `now` applied."""
    result = {key: value for key, value in read.items() if key in now or key not in before}
    for key, value in now.items():
        if key in _NOT_SETTINGS or (key in before and before[key] == value):
            continue
        if key.endswith("_config") and all(isinstance(values.get(key), dict) for values in (read, before, now)):
            # Loading stamps the model's dtype on every sub-config, where it says nothing new.
            is_stated = value.get("dtype") and {"dtype", "torch_dtype"} & read[key].keys()
            unstamped = {} if is_stated else {"dtype": None}
            result[key] = _with_changes(read[key], before[key] | unstamped, value | unstamped)
            continue
        for old in _SUPERSEDED.get(key, ()):
            result.pop(old, None)
        result[_RENAMED[key] if _RENAMED.get(key) in read else key] = value
    return result


class SavedAsRead(PreTrainedConfig):
    """A config that writes the JSON it was given, plus what has changed since, so that other runtimes still load it."""

    # So that `Trainer` hands `compute_metrics` the logits alone.
    keys_to_ignore_at_inference: ClassVar[list[str]] = ["cache", "past_key_values", "image_outputs", "video_outputs"]

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: str | Path, **kwargs: Any) -> Any:
        # The base class warns when the file's model_type is not the class's, which is the rule for published files.
        values, kwargs = cls.get_config_dict(pretrained_model_name_or_path, **kwargs)
        if not values:
            raise OSError(f"{pretrained_model_name_or_path} has no config.json.")
        return cls.from_dict(values, **kwargs)

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        result = super().from_dict(copy.deepcopy(config_dict), **kwargs)
        config = result[0] if isinstance(result, tuple) else result
        config._as_read = {key: value for key, value in copy.deepcopy(config_dict).items() if key != "_commit_hash"}
        return result

    def to_dict(self) -> dict[str, Any]:
        values: dict[str, Any] = super().to_dict()
        values.pop("_as_read", None)
        return values

    def to_diff_dict(self) -> dict[str, Any]:
        read = getattr(self, "_as_read", None)
        if read is None:
            return dict(super().to_diff_dict())
        values = _with_changes(read, type(self)(**copy.deepcopy(read)).to_dict(), self.to_dict())
        if self.architectures:
            values.setdefault("architectures", self.architectures)
        return values

    def save_pretrained(self, save_directory: str | Path, **kwargs: Any) -> None:
        """Leaves out `auto_map` entries whose code is not in `save_directory`."""

        def resolves(reference: str) -> bool:
            return "--" in reference or Path(save_directory, reference.split(".")[0] + ".py").is_file()

        saved = copy.copy(self)
        auto_map = {name: code for name, code in saved.__dict__.pop("auto_map", {}).items() if resolves(code)}
        if auto_map:
            saved.auto_map = auto_map
        super(SavedAsRead, saved).save_pretrained(save_directory, **kwargs)


def as_stock_config(config: PreTrainedConfig) -> PreTrainedConfig:
    """The same settings, sub-configs shared, in the class of transformers' that ours extends."""
    return recast(config, next(it for it in type(config).__mro__ if getattr(transformers, it.__name__, None) is it))


def recast(config: PreTrainedConfig, kind: Any) -> PreTrainedConfig:
    result = object.__new__(kind)
    vars(result).update({key: value for key, value in vars(config).items() if key not in ("_as_read", "model_type")})
    return result


def was_changed_in_depth(config: PreTrainedConfig) -> bool:
    """Whether the caller chose how many layers there are, and not the checkpoint's config.json."""

    def depths(whole: Any) -> list[int | None]:
        parts = whole.text_config, whole.vision_config
        return [getattr(part, name, None) for part in parts for name in ("num_hidden_layers", "depth")]

    read = getattr(config, "_as_read", None)
    return read is None or depths(type(config)(**copy.deepcopy(read))) != depths(config)
