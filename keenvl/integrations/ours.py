"""Telling keenvl's objects from others', by name: an installed keenvl and a bundled one have different classes."""


def is_our_module(name: str) -> bool:
    return name.startswith("keenvl.") or ".keenvl__" in name


def is_ours(value: object) -> bool:
    """Of a class or an instance, and so of a user's subclass too."""
    return any(is_our_module(kind.__module__) for kind in (value if isinstance(value, type) else type(value)).__mro__)


def is_our_model(model: object) -> bool:
    """One around a backbone. So not the base model, and not PEFT's wrappers."""
    return hasattr(type(getattr(model, "model", None)), "decoder_name")
