"""The signatures of classes that hand some of their keywords on to a base class."""

import inspect
import typing


def constructor(cls: type) -> inspect.Signature:
    """The signature of a class, with each keyword that it hands on in `**options`."""
    _, *parameters = inspect.signature(cls.__init__).parameters.values()
    if parameters and typing.get_origin(parameters[-1].annotation) is typing.Unpack:
        (options,) = typing.get_args(parameters.pop().annotation)
        bases = (inspect.signature(base.__init__).parameters for base in cls.__mro__)
        taking = next(base for base in bases if base.keys() >= options.__annotations__.keys())
        parameters += [taking[name] for name in options.__annotations__]
    return inspect.Signature(parameters)


class ClassSignature:
    """A `__signature__` for the class alone. NNX's metaclass would show `(*args, **kwargs)`."""

    def __get__(self, instance: object, cls: type) -> inspect.Signature | None:
        if instance is not None:
            return None
        parameters = constructor(cls).parameters.values()
        return inspect.Signature(
            [parameter.replace(annotation=parameter.empty) for parameter in parameters]
        )
