"""Using a processor that a bundle's code made. That code may be of an earlier release, with other private methods."""

from typing import Any

from keenvl.processing.base import Processor


def as_installed(processor: Any) -> Processor | None:
    """The processor as an instance of this package's class, sharing its state. None if it is not one of keenvl's."""
    if isinstance(processor, Processor):
        return processor
    names = [kind.__name__ for kind in type(processor).__mro__ if ".keenvl__processing__" in kind.__module__]
    classes = {kind.__name__: kind for kind in _subclasses(Processor)}
    if not names or names[0] not in classes:
        return None
    installed = object.__new__(classes[names[0]])
    installed.__dict__ = vars(processor)
    return installed


def _subclasses(kind: type[Processor]) -> list[type[Processor]]:
    return [found for child in kind.__subclasses__() for found in (*_subclasses(child), child)]
