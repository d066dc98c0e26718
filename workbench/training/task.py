"""One rank's surroundings during one job."""

import dataclasses
import threading
from collections.abc import Callable
from pathlib import Path

from workbench.arrays import Array
from workbench.catalog.architecture import Architecture
from workbench.config import Config
from workbench.parallel.communicator import Communicator
from workbench.protocol import Event
from workbench.weights.pieces import Piece
from workbench.weights.stored import WeightFiles, draw


@dataclasses.dataclass
class Task:
    config: Config
    model: Architecture
    weight_files: list[str]
    comm: Communicator
    emit: Callable[[Event], None]
    stop: threading.Event  # set when the user asks for a last checkpoint
    placement: Array | None = None  # as in `protocol.Setup`

    def reader(self) -> Callable[[Piece], Array]:
        """Gives a piece's starting values. The files stay mapped only as long as the reader lives."""
        files = WeightFiles(list(map(Path, self.weight_files)), self.model) if self.weight_files else None

        def read(piece: Piece) -> Array:
            self.comm.pulse.beats += 1
            if files and "lora_" not in piece.name:
                return files.read(piece)
            return draw(piece, self.model, self.config.seed)

        return read
