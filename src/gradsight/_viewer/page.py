"""The viewer and a run in one file, which needs no server and no network."""

import base64
import re
from pathlib import Path

from gradsight._store.reader import Reader
from . import STATIC
from .embedded import embedded
from .points import as_json

MOST_BYTES = 9_500_000
_ENTRY = '<script type="module" src="main.js"></script>'
_POLICY = "default-src 'none'; script-src 'unsafe-inline' data:; style-src data:; img-src data:"


def export(reader: Reader, output: Path) -> list[Path]:
    text = page(reader)
    output.parent.mkdir(parents=True, exist_ok=True)
    output.write_bytes(text.encode())
    return [output]


def framed(reader: Reader) -> str:
    """For a notebook. The sandbox keeps the page and the notebook out of each other's reach."""
    # In single quotes, so that the data's many double quotes do not each take six bytes.
    source = page(reader).replace("&", "&amp;").replace("'", "&#39;")
    return (
        '<iframe title="gradsight" sandbox="allow-scripts" '
        f"style=\"width: 100%; height: 800px; border: 0\" srcdoc='{source}'></iframe>"
    )


def page(reader: Reader) -> str:
    before, after = _shell().split(_ENTRY)
    # Modules that are data: URLs have no folder, so they find each other through an import map.
    modules = {
        f"gradsight/{path.relative_to(STATIC).as_posix()}": _data_url(
            "text/javascript", re.sub(r'from "\./', 'from "gradsight/', path.read_text("utf-8"))
        )
        for path in sorted(STATIC.rglob("*.js"))
    }
    before += (
        f'<script type="importmap">{as_json({"imports": modules})}</script>\n'
        '<script type="module">import "gradsight/main.js";</script>\n'
        '<script type="application/json" id="gradsight-data">'
    )
    after = f"</script>{after}"
    return before + embedded(reader, MOST_BYTES - len((before + after).encode())) + after


def _shell() -> str:
    def inlined(link: re.Match[str]) -> str:
        url = _data_url("text/css", (STATIC / link[1]).read_text("utf-8"))
        return f'<link rel="stylesheet" href="{url}">'

    html = (STATIC / "index.html").read_text("utf-8")
    policy = f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
    html = html.replace("<title>", f"{policy}\n<title>", 1)
    return re.sub(r'<link rel="stylesheet" href="([^"]+)">', inlined, html)


def _data_url(media_type: str, text: str) -> str:
    return f"data:{media_type};charset=utf-8;base64,{base64.b64encode(text.encode()).decode()}"
