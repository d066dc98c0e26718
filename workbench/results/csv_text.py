"""A table as CSV that is safe to open in a spreadsheet."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas as pd


def csv_text(table: "pd.DataFrame") -> str:
    """Without the index."""
    return table.map(_escape_formula).to_csv(index=False)


def _escape_formula(cell: Any) -> Any:
    """The cell, behind an apostrophe if it is text that a spreadsheet would run."""
    if isinstance(cell, str) and (cell.startswith(("\t", "\r")) or cell.lstrip().startswith(("=", "+", "-", "@"))):
        return f"'{cell}"
    return cell
