"""The parts of a page that needs no other file and runs no script. All text is escaped here."""

import base64
import io
from collections.abc import Iterable, Sequence
from html import escape

from matplotlib.figure import Figure

STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1b1f24; background: white;
  max-width: 1260px; margin: auto; padding: 1rem }
h1, p, figcaption { overflow-wrap: anywhere }
.figures { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(100%, 420px), 1fr)); gap: 1.5rem }
figure { margin: 0 } img { width: 100% } figcaption { color: #4a5560; font-size: .9rem }
.wide, pre { overflow-x: auto } table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .25rem .5rem; border-bottom: 1px solid #d8dee4; text-align: right; font-size: .9rem }
td { white-space: nowrap } th { vertical-align: bottom }
th:first-child, td:first-child { text-align: left }
.notice { background: #fff4d6; padding: .6rem 1rem; border-radius: 6px }
"""


def heading(text: str) -> str:
    return f"<h2>{escape(text)}</h2>"


def paragraph(text: str) -> str:
    return f"<p>{escape(text)}</p>"


def notice(text: str) -> str:
    return f"<p class=notice>{escape(text)}</p>"


def verbatim(text: str) -> str:
    return f"<pre>{escape(text)}</pre>"


def table(rows: Sequence[Sequence[object]]) -> str:
    """The first row is the header."""

    def line(tag: str, cells: Sequence[object]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(str(cell))}</{tag}>" for cell in cells) + "</tr>"

    body = "".join(line("td", row) for row in rows[1:])
    return f"<div class=wide><table>{line('th', rows[0])}{body}</table></div>"


def figures(captioned: Iterable[tuple[Figure, str]]) -> str:
    parts = []
    for figure, caption in captioned:
        picture = io.BytesIO()
        figure.savefig(picture, format="png", dpi=150)
        source = f"data:image/png;base64,{base64.b64encode(picture.getvalue()).decode()}"
        text = escape(caption)
        parts.append(f'<figure><img alt="{text}" src="{source}"><figcaption>{text}</figcaption></figure>')
    return f"<div class=figures>{''.join(parts)}</div>"


def page(title: str, parts: Iterable[str]) -> str:
    body = "\n".join(parts)
    return f"""<!doctype html>
<html lang=en><meta charset=utf-8><meta name=viewport content="width=device-width, initial-scale=1">
<meta http-equiv=Content-Security-Policy content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>{escape(title)}</title><style>{STYLE}</style>
<h1>{escape(title)}</h1>
{body}
</html>
"""
