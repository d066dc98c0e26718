"""A run's steps and evaluations as scalars for VisualDL or TensorBoard, under the tags that PaddleNLP gives them."""

import shutil
from pathlib import Path
from typing import Any

_PREFIXES = {"steps": "train", "evaluation": "eval"}  # by table
_NOT_LOGGED = ("step", "warm_up")


class Board:
    """It starts empty, since a continued run logs its whole curve again, without the steps that were lost."""

    def __init__(self, report_to: str, folder: Path) -> None:
        shutil.rmtree(folder, ignore_errors=True)
        if report_to == "visualdl":
            from visualdl import LogWriter as Writer
        else:
            from tensorboardX import SummaryWriter as Writer
        self._writer = Writer(str(folder), flush_secs=5)

    def add(self, tables: dict[str, dict[str, list[Any]]]) -> None:
        for table in _PREFIXES.keys() & tables.keys():
            for column, values in tables[table].items():
                for step, value in zip(tables[table]["step"], values, strict=True):
                    if column not in _NOT_LOGGED and value is not None:
                        self._writer.add_scalar(f"{_PREFIXES[table]}/{column}", float(value), step)

    def close(self) -> None:
        self._writer.close()
