import json
from pathlib import Path

import pytest

from workbench.data.read import read_pairs


@pytest.fixture
def shared():
    folder = Path(__file__).parents[3] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the public sample files are not beside this checkout")
    return folder


@pytest.fixture
def load(tmp_path_factory):
    """Reads records, text or bytes through a new file."""

    def load(content, name="pairs.jsonl", columns=None):
        if isinstance(content, list):
            content = "".join(json.dumps(record) + "\n" for record in content)
        path = tmp_path_factory.mktemp("data") / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_pairs(str(path), columns)

    return load
