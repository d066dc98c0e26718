"""A message as bytes: JSON and safetensors, never a pickle. It is checked against its class when it arrives."""

import functools
import json
from typing import Any, get_args

import numpy as np
import pydantic
import safetensors.numpy

from workbench.arrays import Array
from workbench.protocol import Event, Message

_CLASSES = {kind.__name__: kind for kind in get_args(Message)}
_ARRAY = "$array"


def encode(message: Message) -> bytes:
    arrays: dict[str, Array] = {}

    def as_json(value: Any) -> dict[str, Any]:
        if isinstance(value, np.ndarray):
            key = str(len(arrays))
            arrays[key] = np.ascontiguousarray(value)
            return {_ARRAY: key}
        return {name: getattr(value, name) for name in value.__dataclass_fields__}

    text = json.dumps([type(message).__name__, message], default=as_json)
    return text.encode() + b"\n" + safetensors.numpy.save(arrays)


@functools.cache
def _validator(name: str) -> pydantic.TypeAdapter[Any]:
    # In a list, because an adapter takes a config for any type but a dataclass itself.
    return pydantic.TypeAdapter(list[_CLASSES[name]], config={"arbitrary_types_allowed": True})  # type: ignore[valid-type]


def decode(raw: bytes) -> Message:
    text, _, stored = raw.partition(b"\n")
    arrays = safetensors.numpy.load(stored)
    name, fields = json.loads(text, object_hook=lambda found: arrays[found[_ARRAY]] if _ARRAY in found else found)
    return _validator(name).validate_python([fields])[0]


def decode_event(raw: bytes) -> Event:
    message = decode(raw)
    if not isinstance(message, Event):
        raise TypeError(f"expected an event, got {type(message).__name__}")
    return message
