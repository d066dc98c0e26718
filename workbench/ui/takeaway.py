"""What every widget lets its user take away: the Python for what is on screen, and files."""

import itertools
from collections.abc import Callable
from html import escape
from pathlib import Path
from typing import NamedTuple

import ipywidgets as widgets

from workbench.ui import markup, shell

_COPY_BUTTON = (
    '<button class="bench-copy" onclick="navigator.clipboard.writeText(this.nextSibling.textContent)'
    ".then(() => this.textContent = 'Copied')\">Copy to the clipboard</button>"
)


class CopyAsPython(widgets.HTML):
    """Empty until its `button` is pressed. Its owner calls `clear` whenever `source` would give other code."""

    value: str

    def __init__(self, source: Callable[[], str]) -> None:
        super().__init__()
        self._source = source
        self.button = shell.button("Copy as Python", "The code that gives what is on screen", self.toggle)

    def toggle(self) -> None:
        self.value = "" if self.value else markup.attempt(lambda: _COPY_BUTTON + markup.code_html(self._source()))

    def clear(self) -> None:
        self.value = ""


class Saved(NamedTuple):
    path: Path
    media_type: str

    def html(self) -> str:
        """A link that carries the file itself, since the notebook server may not serve its folder."""
        name = escape(self.path.name)
        url = markup.data_url(self.media_type, self.path.read_bytes())
        where = f'<span class="bench-soft">Saved in {escape(str(self.path.parent))}</span>'
        return f'<a download="{name}" href="{url}">Download {name}</a> {where}'


def free_path(name: str) -> Path:
    """In the working folder, whose files are not ours to replace."""
    plain = Path(name).absolute()
    numbered = (plain.with_stem(f"{plain.stem}-{number}") for number in itertools.count(2))
    return next(path for path in itertools.chain([plain], numbered) if not path.exists())
