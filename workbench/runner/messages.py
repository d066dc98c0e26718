"""What travels between the notebook and a rank: JSON and arrays, never a pickle."""

import dataclasses
import json
from typing import Any, Self

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray


@dataclasses.dataclass
class Message:
    kind: str
    values: dict[str, Any] = dataclasses.field(default_factory=dict)
    arrays: dict[str, NDArray[Any]] = dataclasses.field(default_factory=dict)

    def __getitem__(self, key: str) -> Any:
        return self.values[key]

    def encode(self) -> bytes:
        arrays = {name: np.ascontiguousarray(array) for name, array in self.arrays.items()}
        return json.dumps([self.kind, self.values]).encode() + b"\n" + safetensors.numpy.save(arrays)

    @classmethod
    def decode(cls, raw: bytes) -> Self:
        text, _, arrays = raw.partition(b"\n")
        kind, values = json.loads(text)
        return cls(kind, values, safetensors.numpy.load(arrays))
