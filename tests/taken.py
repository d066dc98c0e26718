"""What a widget's buttons hand over, as its user would get it."""

import base64
import html
import io
import re
import time

import nbformat
import pandas as pd


def copied(widget):
    """Presses Copy as Python, runs the code, and returns its variables."""
    code = widget._takeaways.code
    code.clear()
    code.button.click()
    return executed(code.value)


def executed(markup):
    (source,) = re.findall(r'<pre class="bench-code">(import .*?)</pre>', markup, re.DOTALL)
    variables = {}
    exec(html.unescape(source), variables)
    return variables


def _downloaded(widget, button):
    button.click()
    return base64.b64decode(re.search(r';base64,([^"]*)"', widget._takeaways.link.value)[1]).decode()


def exported_page(widget):
    return _downloaded(widget, widget._takeaways.export_html)


def exported_table(widget):
    return pd.read_csv(io.StringIO(_downloaded(widget, widget._takeaways.export_csv)))


def saved_with(text, page, path):
    """The notebook that is open in `page`, once a save has written `text` to it."""
    deadline = time.monotonic() + 30
    while text not in path.read_text():
        assert time.monotonic() < deadline
        page.keyboard.press("Control+s")
        page.wait_for_timeout(500)
    return nbformat.read(path, as_version=4)
