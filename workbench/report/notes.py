"""An author's Markdown as HTML that runs nothing and fetches nothing."""

from html import escape

from markdown_it import MarkdownIt

_LEVELS_ABOVE = 2  # the report's title, and the heading of the notes


def notes_html(markdown: str) -> str:
    """CommonMark with tables. HTML in it stays text, and an image becomes a link unless its address holds its data.

    The parser itself refuses links to javascript:, vbscript:, file: and data: other than an image's.
    """
    parser = MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"])
    tokens = parser.parse(markdown)
    for token in tokens:
        if token.type in ("heading_open", "heading_close"):
            token.tag = f"h{min(int(token.tag[1]) + _LEVELS_ABOVE, 6)}"
        for part in token.children or ():
            if part.type == "image" and not str(part.attrs["src"]).startswith("data:"):
                part.type = "html_inline"
                part.content = f'<a href="{escape(str(part.attrs["src"]))}">{escape(part.content or "image")}</a>'
    return parser.renderer.render(tokens, parser.options, {})
