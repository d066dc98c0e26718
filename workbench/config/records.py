"""Pairs and routing given in memory, saved as a file so that a Config stays JSON and its run can be repeated."""

import hashlib
import json
import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import safetensors.numpy

from workbench.errors import InputError, unexpected
from workbench.files import cache_root, data_dir, write_atomically


def store_records(records: Any) -> str:
    """Saves a list of dicts, a DataFrame or a `datasets` object as JSON Lines, and returns a path named after them."""
    if isinstance(records, Mapping) and "train" in records:  # a DatasetDict
        records = records["train"]
    if hasattr(records, "iloc") and hasattr(records, "columns"):
        if records.columns.has_duplicates:
            raise InputError(f"data has two columns of one name: {list(records.columns)}. Rename one.")
        records = records.astype(object).where(records.notna(), None).to_dict("records")
    if isinstance(records, Mapping | str | bytes) or not isinstance(records, Iterable):
        raise unexpected(records, "data as a path, a list of dicts, a DataFrame or one split of a dataset")
    lines = []
    for row, record in enumerate(records, 1):
        try:
            if not isinstance(record, Mapping):
                raise unexpected(record, "a dict")
            lines.append(json.dumps(dict(record), default=_plain).encode() + b"\n")
        except (TypeError, ValueError, RecursionError) as error:
            raise InputError(f"data, row {row}: {error}") from None
    content = b"".join(lines)
    name = f"records-{hashlib.sha256(content).hexdigest()[:16]}.jsonl"
    # The first release kept them in the cache. Its runs have that path in their identity, and are reused by it.
    if os.path.isfile(released := cache_root() / "data" / name):
        return str(released)
    path = data_dir("data") / name
    if not path.exists():
        write_atomically(path, content)
    return str(path)


def store_routing(source: Any) -> str:
    """Saves the routing of a run, or of a study's last run that has any, and returns a path named after it."""
    runs = [run for run in getattr(source, "runs", [source]) if "routing" in getattr(run, "arrays", ())]
    if not runs:
        raise ValueError("holds no recorded routing; train a MoE model with record_routing=True")
    *_, run = [run for run in runs if run.status == "ok"] or runs
    rows = np.ascontiguousarray(run.arrays["routing"])
    content = safetensors.numpy.save({"routing": rows, "experts": np.array([run.architecture["experts"]])})
    path = data_dir("recordings") / f"routing-{hashlib.sha256(content).hexdigest()[:16]}.safetensors"
    if not path.exists():
        write_atomically(path, content)
    return str(path)


def _plain(value: Any) -> Any:
    """NumPy values become Python's. Others, such as dates, become an object that no layout takes for text."""
    return value.tolist() if hasattr(value, "tolist") else {"unsupported type": type(value).__name__}
