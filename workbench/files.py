"""Where the workbench keeps its caches, and how it writes files that must be whole or absent."""

import contextlib
import hashlib
import json
import os
import tempfile
import uuid
from pathlib import Path
from typing import Any

from workbench.errors import InputError


def cache_dir(name: str) -> Path:
    """A folder under $WORKBENCH_CACHE, else the user's cache, else (no writable home) the temporary one."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "paddle-workbench"
    spare = Path(tempfile.gettempdir()) / f"paddle-workbench-{os.getuid()}"
    chosen = os.environ.get("WORKBENCH_CACHE")
    for root in [Path(chosen)] if chosen else [home, spare]:
        with contextlib.suppress(OSError):
            root.mkdir(mode=0o700, parents=True, exist_ok=True)
            (root / name).mkdir(exist_ok=True)
            # Compiled kernels are loaded from here, so a folder that someone else made will not do.
            if os.access(root / name, os.W_OK) and (root != spare or root.stat().st_uid == os.getuid()):
                return root / name
    raise InputError(f"cannot write a cache in {chosen or home}: set WORKBENCH_CACHE to a writable folder")


def write_atomically(path: Path, content: bytes) -> None:
    """A reader, or a crash, sees the old file or the new one and never a part."""
    draft = path.with_name(f".{uuid.uuid4().hex}.part")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise OSError(error.errno, f"could not write {path}: {error.strerror}") from error


def digest(value: Any) -> str:
    """A short, stable name for a JSON value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def sealed_json(values: dict[str, Any]) -> bytes:
    """A document with a checksum, so that damage which leaves valid JSON is found too."""
    return json.dumps(values | {"seal": digest(values)}, indent=1).encode()


def unsealed_json(raw: bytes, version: int) -> dict[str, Any]:
    """Raises ValueError for anything but a whole document of this format version."""
    values = json.loads(raw)
    if not isinstance(values, dict) or values.pop("seal", None) != digest(values):
        raise ValueError("it does not match its own checksum")
    if values.get("format") != version:
        raise ValueError(f"it is not in format {version}; a later version may have written it")
    return values


def user_path(path: str | os.PathLike[str]) -> Path:
    """With ~ expanded. `Path.expanduser` would raise for a name that merely begins with one."""
    return Path(os.path.expanduser(path))
