"""A widget's result as plain HTML, which a saved notebook keeps when the widget has gone with its kernel.

It is an output of its own, under the widget's. A display id lets any thread replace it long after the cell has ended,
and leaves the widget's own output alone, which would otherwise be built anew and lose its focus. The live widget
carries a style rule that hides it, so it shows exactly when the widget does not.
"""

import threading
import time
import uuid

from IPython.display import display, update_display


class Snapshot:
    def __init__(self, style: str) -> None:
        self._style = style
        self._id = f"bench-snapshot-{uuid.uuid4().hex}"
        self._lock = threading.Lock()  # over the next three, so that the newest is also the last to be sent
        self.html = ""
        self._taken_at = ""
        self._is_displayed = False

    @property
    def hiding_rule(self) -> str:
        """CSS for the live widget to carry. In JupyterLab it also takes away the output's empty row."""
        return f".{self._id}, .jp-OutputArea-child:has(.{self._id}) {{ display: none !important; }}"

    def display(self) -> None:
        """Adds it to the running cell's outputs."""
        with self._lock:
            display(self.bundle() or self._placeholder(), raw=True, display_id=self._id)
            self._is_displayed = True

    def replace(self, html: str) -> None:
        """In every cell that it was displayed in. Empty text leaves nothing."""
        with self._lock:
            if html == self.html:
                return
            self.html = html
            self._taken_at = time.strftime("%Y-%m-%d %H:%M")
            if self._is_displayed:
                update_display(self.bundle() or self._placeholder(), raw=True, display_id=self._id)

    def bundle(self) -> dict[str, str]:
        """By media type. Empty while there is no result."""
        if not self.html:
            return {}
        # MathJax would read two dollar signs in a user's text as a formula.
        classes = f"bench bench-snapshot {self._id} mathjax_ignore tex2jax_ignore"
        date = (
            f'<div class="bench-soft">As the widget showed it on {self._taken_at}. Run the cell to use it again.</div>'
        )
        return {"text/html": f'<style>{self._style}</style><div class="{classes}">{self.html}{date}</div>'}

    def _placeholder(self) -> dict[str, str]:
        return {"text/html": f'<div class="{self._id}"></div>'}
