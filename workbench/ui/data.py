"""A look at the data before training on it: layout, lengths, what the limits cut, and length bias."""

import collections
import math
from collections.abc import Mapping
from html import escape
from typing import TYPE_CHECKING, Any

import ipywidgets as widgets
import numpy as np

from workbench.api.data import SUMMARY_READS, summarise_data
from workbench.arrays import Array
from workbench.config import Config
from workbench.data.cuts import Cut
from workbench.data.summary import Summary
from workbench.errors import InputError
from workbench.results import python_text
from workbench.rules import resolve
from workbench.ui import background, markup, shell
from workbench.ui.fields import field_for
from workbench.ui.form import Form, setting_of
from workbench.ui.takeaway import Shown, Takeaways

if TYPE_CHECKING:
    import pandas as pd

_CHIPS = [name for name in SUMMARY_READS if Config.choices(name)]
_MOST_BINS = 30
_MOST_ORIGINS = 5  # of the pairs skipped for one reason
_LONGEST_TEXT = 600  # characters
_OPEN_CUTS = 3  # pairs; more are behind a click
_MOST_CUTS = 100


class _OneOfEach(Form):
    """A click on a second chip replaces the first, since the view has no axes."""

    def update(self, changes: Mapping[str, list[Any]]) -> None:
        def is_second_chip(name: str, held: list[Any]) -> bool:
            return name in _CHIPS and len(held) == 2 and held[:1] == self.values.get(name)

        super().update({name: held[1:] if is_second_chip(name, held) else held for name, held in changes.items()})


class DataView(shell.Frame):
    """`wb.summarise_data`, under the settings that decide it. Train on `config` to train on what it shows."""

    def __init__(self, config: Config | None = None) -> None:
        self._form = _OneOfEach(config)
        self._given = config or Config()
        self._fields = [field_for(self._form, name) for name in SUMMARY_READS]
        self._takeaways = Takeaways("data")
        self._summary = widgets.HTML()
        self._drawing = background.Later(self._draw, idle=True)
        super().__init__(*self._fields, self._takeaways, self._summary)
        self._form.listeners.append(self._settings_edited)
        self._settings_edited()

    @property
    def config(self) -> Config:
        """The Config that it was given, with what its controls hold now."""
        shown = {name: held for name, held in self._form.values.items() if setting_of(name) in SUMMARY_READS}
        for name, held in shown.items():
            if len(held) > 1:
                raise InputError("This view shows one configuration; keep one value of each setting.", field=name)
        return self._given.replace(**dict.fromkeys(SUMMARY_READS) | {name: value for name, (value,) in shown.items()})

    def _settings_edited(self) -> None:
        self._summary.value = markup.soft("Reading… While ranks are at work this waits for a pause.")
        self._offer(None)
        self._drawing.request()

    def _draw(self) -> None:
        values = self._form.values
        shown = None
        refusal = {}  # by the setting that it blames
        try:
            shown = self._read()
            html = shown.html
        except Exception as error:  # in a thread it would go unseen
            html = markup.error_html(error)
            if isinstance(error, InputError) and error.field:
                refusal[setting_of(error.field)] = str(error)
        if values is self._form.values:  # else another drawing is due
            self._summary.value = html
            self._offer(shown)
            for field in self._fields:
                field.mark(idle_because=None, is_wrong=field.name in refusal, error=refusal.get(field.name, ""))

    def _read(self) -> Shown:
        config = self.config
        # What a run would refuse of these settings is refused here. The others are not this view's to judge.
        resolve(Config(**{name: value for name, value in config.given().items() if name in SUMMARY_READS}))
        summary = summarise_data(config)
        return Shown(python=lambda: _python(config), html=_html(config, summary), table=lambda: _cuts_table(summary))

    def _offer(self, shown: Shown | None) -> None:
        self._takeaways.offer(shown)
        self._leave_in_notebook(shown.html if shown else "")


def _python(config: Config) -> str:
    statements = f"config = {python_text.config_call(config.given())}\nsummary = wb.summarise_data(config)\nsummary\n"
    return f"{python_text.IMPORT}\n{statements}"


def _cuts_table(summary: Summary) -> "pd.DataFrame":
    import pandas as pd

    return pd.DataFrame(summary.cuts, columns=Cut._fields)


def summary_html(config: Config) -> str:
    """Counts, lengths, remarks, cuts and the first pairs of a Config's data."""
    return _html(config, summarise_data(config))


def _html(config: Config, summary: Summary) -> str:
    limits = f"max_seq_len={summary.max_seq_len} and max_prompt_len={summary.max_prompt_len}"
    return (
        f'<div class="bench-tiles">{_count_tiles(summary)}</div>'
        + f'<div class="bench-tiles">{_length_tiles(summary)}</div>'
        + markup.soft(f"Counted in {config.data}, with the tokens of {config.model}, under {limits}.")
        + markup.notes(_remarks(summary))
        + _cuts_html(summary.cuts)
        + "<h4>The first pairs</h4>"
        + "".join(_pair_html(pair) for pair in summary.preview)
    )


def _tile(title: str, figure: str, remark: str, picture: str = "") -> str:
    return f'<div class="bench-card"><h4>{title}</h4><b>{figure}</b>{picture}{markup.soft(remark)}</div>'


def _count_tiles(summary: Summary) -> str:
    layout = summary.layout.replace("/", " / ")  # so that it can break
    pairs = _tile("Pairs", f"{summary.pairs:,}", f"{len(summary.skipped):,} skipped. Layout: {layout}")
    cut = _tile(
        f"Cut at {summary.max_seq_len} tokens",
        f"{summary.cut_pairs:,} of {summary.measured:,}",
        f"{summary.cut_tokens:,} tokens in all; {summary.cut_to_identical:,} pairs left with identical replies",
    )
    length_bias = _tile(
        "Chosen is longer",
        f"in {summary.chosen_longer:.0%}",
        f"and shorter in {summary.rejected_longer:.0%}; {summary.mean_length_difference:+.1f} tokens on average",
    )
    return pairs + cut + length_bias


def _length_tiles(summary: Summary) -> str:
    tiles = []
    for part, lengths in summary.lengths.items():
        extent = f"{lengths.min():,} to {lengths.max():,} tokens"
        tiles.append(_tile(part, f"median {np.median(lengths):,.0f}", extent, _histogram(lengths)))
    return "".join(tiles)


def _histogram(lengths: Array) -> str:
    """As an SVG, in which a bin is one unit wide and a pair one unit high."""
    # Bins of whole tokens, or some would hold more lengths than their neighbours.
    possible_lengths = lengths.max() - lengths.min() + 1
    bin_width = math.ceil(possible_lengths / _MOST_BINS)
    counts = np.bincount((lengths - lengths.min()) // bin_width)
    height = counts.max()
    bars = [f'<rect x="{x}" y="{height - count}" width=".85" height="{count}"/>' for x, count in enumerate(counts)]
    return f'<svg viewBox="0 0 {len(counts)} {height}" preserveAspectRatio="none">{"".join(bars)}</svg>'


def _remarks(summary: Summary) -> list[str]:
    origins_by_reason = collections.defaultdict(list)
    for origin, reason in summary.skipped:
        origins_by_reason[reason].append(origin)
    remarks = [
        f"{len(origins):,} skipped as {reason}, first at {', '.join(origins[:_MOST_ORIGINS])}"
        for reason, origins in origins_by_reason.items()
    ]
    remarks += summary.notes
    return [*remarks, summary.sampling] if summary.sampling else remarks


def _pair_html(pair: dict[str, str]) -> str:
    rows = ""
    for part, text in pair.items():
        if len(text) > _LONGEST_TEXT:
            text = f"{text[:_LONGEST_TEXT]}…"
        rows += f'<span class="bench-soft">{part}</span><span>{escape(text)}</span>'
    return f'<div class="bench-pair">{rows}</div>'


def _cuts_html(cuts: list[Cut]) -> str:
    """The pairs that lose the most come first."""
    by_origin = collections.defaultdict(list)
    for cut in cuts:
        by_origin[cut.origin].append(cut)
    worst_first = sorted(by_origin.values(), key=lambda of_pair: -sum(cut.lost for cut in of_pair))
    if not worst_first:
        return ""
    pairs = [_cut_pair_html(of_pair) for of_pair in worst_first[:_MOST_CUTS]]
    html = "<h4>Where pairs are cut, the largest loss first</h4>" + "".join(pairs[:_OPEN_CUTS])
    if more := pairs[_OPEN_CUTS:]:
        of_all = f", of {len(worst_first):,} in all" if len(worst_first) > _MOST_CUTS else ""
        html += f"<details><summary>{len(more)} more{of_all}</summary>{''.join(more)}</details>"
    return f'<div class="bench-cuts">{html}</div>'


def _cut_pair_html(cuts: list[Cut]) -> str:
    rows = f'<span class="bench-soft">origin</span><span>{escape(cuts[0].origin)}</span>'
    for cut in cuts:
        where = f"<b>Loses tokens {cut.start + 1:,} to {cut.start + cut.lost:,} of {cut.tokens:,}:</b>"
        text = f"{escape(cut.text_before)}<del>{escape(cut.text_lost)}</del>{escape(cut.text_after)}"
        rows += f'<span class="bench-soft">{cut.part}</span><span class="bench-quote">{where} {text}</span>'
    return f'<div class="bench-pair">{rows}</div>'
