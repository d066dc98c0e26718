"""What all panels share: the sheet with its title and legend, stacked bars and heat maps.

rcParams belong to the user, and to every thread at once, so they are never changed: each colour and
font is set on its artist. A sheet is white in both notebook themes, as it is on paper.
"""

import functools
import io
import math
import textwrap
import threading
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any, Self

import matplotlib.figure
import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.font_manager import fontManager
from matplotlib.patches import Patch
from matplotlib.text import Text
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike, NDArray
from PIL import Image

from workbench.plots._palette import COLOURS, FAINT, GREY, INK, MUTED, SHADES
from workbench.results import phrases

LOCK = threading.RLock()
"""matplotlib's fonts and text caches are shared between figures."""

WIDTH, DPI = 9.0, 144
MOST_NAMED = 32
"""With more runs than this, all are drawn, but they are numbered and not named."""
_PAPER = {"facecolor": "white", "linewidth": 0, "pad": 1}
_CJK = (
    "Noto Sans CJK SC", "Noto Sans CJK JP", "Source Han Sans SC", "PingFang SC", "Hiragino Sans GB",
    "Microsoft YaHei", "WenQuanYi Micro Hei", "WenQuanYi Zen Hei", "Arial Unicode MS", "Droid Sans Fallback",
)  # fmt: skip


@functools.cache
def _fonts() -> list[str]:
    installed = {font.name for font in fontManager.ttflist}
    return ["DejaVu Sans", *[name for name in _CJK if name in installed][:1]]


class Figure(matplotlib.figure.Figure):
    """Shows itself in a cell, whether or not pyplot has been set up."""

    def savefig(self, *arguments: Any, **options: Any) -> None:
        with LOCK:
            super().savefig(*arguments, **options)

    def _repr_png_(self) -> tuple[bytes, dict[str, int]]:
        return to_png(self), {"width": round(self.get_figwidth() * 96)}


def to_png(figure: matplotlib.figure.Figure) -> bytes:
    with LOCK:
        dpi = figure.dpi
        figure.set_dpi(DPI)
        try:
            pixels, size = FigureCanvasAgg(figure).print_to_buffer()
        finally:
            figure.set_dpi(dpi)
    # A palette makes the file a third of the size, which keeps reports and saved notebooks small.
    image = Image.frombytes("RGBA", size, pixels).convert("RGB").quantize(255, Image.Quantize.FASTOCTREE)
    # The paper gets an entry of its own, or it would be averaged with the palest cells.
    paper = np.frombuffer(pixels, np.uint32).reshape(size[::-1]) == 0xFFFFFFFF
    image.putpalette([*(image.getpalette() or ()), *[255] * 768][:768])
    image.paste(255, mask=Image.fromarray(paper))
    image.save(file := io.BytesIO(), "png")
    return file.getvalue()


def _columns(text: str) -> int:
    return sum(1 + (unicodedata.east_asian_width(letter) in "WF") for letter in text)


def wrap(text: str, width: int, most: int = 3) -> list[str]:
    """Lines of at most `width` Latin letters. What is too long loses its middle, as ends tell paths apart."""
    text = "".join(letter if letter.isprintable() else " " for letter in text)
    width = width * len(text) // _columns(text) if text else width
    if len(text) > (room := (width - 4) * most):
        text = f"{text[: room // 2]}…{text[-room // 2 + 1 :]}"
    return textwrap.wrap(text, width, break_on_hyphens=False)


class Sheet:
    """A figure in the making. `height` is that of the axes, in inches; the title and legend add their own."""

    def __init__(self, height: float, columns: int = 1, rows: int = 1, width: float = WIDTH, **shared: Any) -> None:
        self.figure = Figure((width, 1), DPI, facecolor="white", layout="constrained")
        self.height, self.title, self.notes = height, "", ""
        self.legend: dict[str, Artist] = {}
        grid = self.figure.subplots(rows, columns, squeeze=False, **shared).flat if columns else []
        self.axes: list[Axes] = list(grid)
        for axes in self.axes:
            axes.set(facecolor="white", axisbelow=True)
            axes.grid(False)
            axes.spines[["top", "right"]].set_visible(False)
            axes.spines[:].set_color(GREY)
            axes.tick_params(color=GREY, labelcolor=INK, labelsize=8.5, grid_color=FAINT)

    def titled(self, title: str, *notes: str) -> Self:
        self.title, self.notes = title, " ".join(filter(None, notes))
        return self

    def key(self, colours: Mapping[str, str]) -> None:
        self.legend |= {name: Patch(facecolor=colour, linewidth=0) for name, colour in colours.items()}

    def finish(self, subject: str = "") -> Figure:
        figure, width = self.figure, self.figure.get_figwidth()
        title = wrap(self.title, int(width * 9.4))
        notes = wrap(subject, int(width * 15), 2) + wrap(self.notes, int(width * 15), 5)
        below_title = 0.14 + 0.22 * len(title)
        head = below_title + 0.16 * len(notes) + 0.06
        height = head + self.height + self._add_legend()
        figure.set_figheight(height)
        figure.set_layout_engine("constrained", rect=(0.008, 0, 0.984, 1 - head / height), h_pad=0.06)
        for axes in figure.axes:
            for label in (axes.xaxis.label, axes.yaxis.label, axes.title):
                label.set(color=INK, size=9)
        left = 0.12 / width
        figure.text(left, 1 - 0.12 / height, "\n".join(title), va="top", size=11.5, weight="bold", color=INK)
        figure.text(left, 1 - below_title / height, "\n".join(notes), va="top", size=8.5, color=MUTED)
        figure.set_label(self.title)
        for text in figure.findobj(Text):  # a user's $ is not mathematics
            text.set_parse_math(False)
            text.set_usetex(False)
            text.set_fontfamily(_fonts())
        return figure

    def _add_legend(self) -> float:
        """Returns its height."""
        if not self.legend:
            return 0.0
        room = int(self.figure.get_figwidth() * 14.5)
        names = ["".join(wrap(name, room - 8, 1)) for name in self.legend]
        widths = [_columns(name) + 8 for name in names]
        rows = 1 if sum(widths) <= room else math.ceil(len(names) / max(room // max(widths), 1))
        self.figure.legend(
            list(self.legend.values()), names, loc="outside lower center", ncols=math.ceil(len(names) / rows),
            frameon=False, fontsize=8.5, labelcolor=INK, columnspacing=1.4, handlelength=1.8,
        )  # fmt: skip
        return 0.12 + 0.18 * rows


def note(axes: Axes, text: str, x: float, y: float, colour: str = INK) -> None:
    """Just right of a point."""
    offset: dict[str, Any] = {"xytext": (5, 0), "textcoords": "offset points", "annotation_clip": False}
    axes.annotate(text, (x, y), va="center", size=8.5, color=colour, bbox=_PAPER, **offset)


def legible_on(background: Any) -> str:
    """The colour for text on this RGB or RGBA."""
    return "white" if np.dot(background[:3], (0.3, 0.59, 0.11)) < 0.55 else INK


def boxes(axes: Axes, left: ArrayLike, right: ArrayLike, y: ArrayLike, height: float, colour: Any) -> None:
    """Horizontal bars as one artist, which for thousands is a hundred times faster than `barh`."""
    x0, x1, middle = np.broadcast_arrays(*(np.asarray(values, float) for values in (left, right, y)))
    y0, y1 = middle - height / 2, middle + height / 2
    corners = np.array([[x0, y0], [x1, y0], [x1, y1], [x0, y1]]).transpose(2, 0, 1)
    axes.add_collection(PolyCollection(list(corners), facecolors=colour, linewidths=0))


def crowd(axes: Axes, curves: Sequence[NDArray[Any]], colours: Sequence[str]) -> None:
    """Curves of [points, 2] that are too many to name, as one artist. A dot marks where each ends."""
    axes.add_collection(LineCollection(curves, colors=colours, linewidths=1))
    x, y = np.transpose([curve[-1] for curve in curves])
    axes.scatter(x, y, 14, colours, linewidths=0, zorder=3)


def heat_map(table: pd.DataFrame, label: str, form: str, top: float) -> Sheet:
    """Axes are named after the table's index and columns. Cells carry their values where those fit."""
    sheet = Sheet(min(1.4 + 0.3 * len(table), 5.5), width=min(5.5 + 0.25 * table.shape[1], WIDTH))
    axes = sheet.axes[0]
    image = axes.imshow(
        table.to_numpy(float), aspect="auto", interpolation="nearest", origin="upper", cmap=SHADES, vmin=0, vmax=top
    )
    bar = sheet.figure.colorbar(image, ax=axes, label=label, pad=0.02, aspect=14)
    bar.ax.tick_params(color=GREY, labelcolor=INK, labelsize=8.5)
    bar.ax.spines[:].set_visible(False)
    for axis, index in ((axes.xaxis, table.columns), (axes.yaxis, table.index)):
        every = math.ceil(len(index) / 24)
        axis.set_ticks(range(0, len(index), every), [str(value) for value in index[::every]])
        axis.set_label_text(str(index.name))
    axes.spines[:].set_visible(False)
    if max(table.shape) <= 12:
        for (y, x), value in np.ndenumerate(table.to_numpy(float)):
            if not np.isnan(value):
                colour = legible_on(image.to_rgba(value))
                axes.text(x, y, format(value, form), ha="center", va="center", size=8.5, color=colour)
    return sheet


def rows(labels: Sequence[str]) -> Sheet:
    """A sheet with one row for each label, from the top."""
    named = len(labels) <= MOST_NAMED
    lines = [wrap(label, 46) for label in labels] if named else []
    pitch = 0.15 + 0.14 * max(map(len, lines), default=1)
    sheet = Sheet(0.7 + pitch * len(labels) if named else 6.5)
    axes = sheet.axes[0]
    axes.set_ylim(len(labels) - 0.4, -0.6)
    axes.grid(True, axis="x")
    if named:
        axes.set_yticks(range(len(labels)), ["\n".join(label) for label in lines])
        axes.tick_params(axis="y", length=0)
    else:
        axes.yaxis.set_major_locator(MaxNLocator(integer=True))
        axes.set_ylabel("position in the study")
    return sheet


def bars(
    table: pd.DataFrame, labels: Mapping[str, str], kind: str, axis: str,
    colours: Mapping[str, Any] = COLOURS, ends: Mapping[str, str] | None = None,
) -> Sheet:  # fmt: skip
    """A stacked bar for each label. `kind` is a kind of unit, and `axis` has a {} for the unit's name."""
    table, sheet = table.reindex(list(labels)).astype(float), rows(list(labels.values()))
    axes, totals = sheet.axes[0], table.sum(axis=1, min_count=1)
    name, size = phrases.unit(totals.max(), kind)
    parts = table.loc[:, table.sum() > 0].fillna(0) / size
    rights, named = parts.cumsum(axis=1), len(table) <= MOST_NAMED
    for part in parts:
        span = rights[part] - parts[part], rights[part]
        boxes(axes, *span, range(len(table)), 0.68 if named else 1, colours.get(part, MUTED))
    if table.shape[1] > 1:
        sheet.key({part: colours.get(part, MUTED) for part in parts})
    for y, (label, total) in enumerate(totals.items()):
        if np.isnan(total):
            note(axes, "not recorded" if named else "×", 0, y, MUTED)
        elif named:
            note(axes, ends[label] if ends else phrases.amount(total, kind), total / size, y)
    axes.set(xlim=(0, 1.12 * totals.max() / size or 1), xlabel=axis.format(name))
    return sheet
