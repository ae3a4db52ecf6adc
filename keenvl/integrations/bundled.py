"""What a bundle's `auto_map` names. Importing it changes nothing for checkpoints that are not bundles."""

from typing import Any

from transformers import PreTrainedConfig

from keenvl.integrations.auto import register_models
from keenvl.integrations.auto_processor import AutoProcessor
from keenvl.integrations.families import config_classes, model_classes
from keenvl.integrations.pipeline import install_pipeline


class _Entry:
    @classmethod
    def register_for_auto_class(cls, auto_class: object = None) -> None:
        """Nothing to do: our `save_pretrained` methods copy the code themselves."""


class BundledConfig(_Entry):
    @staticmethod
    def from_pretrained(source: str, /, **kwargs: Any) -> Any:
        values, kwargs = PreTrainedConfig.get_config_dict(source, **kwargs)
        return config_classes()[values["model_type"]].from_dict(values, **kwargs)


class BundledModel(_Entry):
    """Reached only with a config of another class: the Auto classes know `BundledConfig`'s results."""

    config_class = PreTrainedConfig

    @staticmethod
    def from_pretrained(source: str, /, *args: Any, config: PreTrainedConfig, **kwargs: Any) -> Any:
        ours = config_classes()[config.model_type].from_dict(config.to_dict())
        return model_classes()[type(ours)].from_pretrained(source, *args, config=ours, **kwargs)


class BundledProcessor(_Entry):
    from_pretrained = staticmethod(AutoProcessor.from_pretrained)


register_models()
install_pipeline()
