"""Audits, comparisons and studies as HTML pages or Markdown. Every value is escaped, and pictures are inline."""

import functools
import html
import re
from pathlib import Path
from typing import Any

import jinja2
from jinja2 import TemplateError

from kerascov._src.core import storage
from kerascov._src.report import changes, findings, weak_classes, wording

__all__ = ["TemplateError", "framed", "render", "save", "template"]


@functools.cache
def template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("kerascov._src.report"),
        autoescape=name.endswith(".html"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {"wording": wording, "changes": changes, "weak_classes": weak_classes}
    environment.filters |= {
        "percent": lambda share: "n/a" if share is None else f"{share:.1%}",
        "commas": lambda count: "n/a" if count is None else f"{count:,}",
        "figure": lambda value: (
            "n/a" if value is None else f"{value:,.0f}" if 999 < abs(value) < 1e7 else f"{value:.3g}"
        ),
        "image": lambda encoded: f"data:image/{'jpeg' if encoded.startswith('/9j/') else 'png'};base64,{encoded}",
        "text": _as_markdown,
    }
    return environment.get_template(name)


def _as_markdown(text: Any) -> str:
    """On one line, with no markup. The joiner keeps a host from making a mention or a link of "@name" or "#17"."""
    escaped = re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", " ".join(str(text).split()))
    return re.sub(r"@|#|:(?=//)|(?<=www)\.", "\\g<0>\u2060", escaped)


def render(name: str, record: dict[str, Any], before: Any, rows: list[changes.Change], warnings: list[str]) -> str:
    """An audit, with the `rows` of what changed since the one `before`."""
    audits = [("Before", before), ("After", record)] if before else [("", record)]
    top = findings.top_findings(record)
    return template(name).render(audit=record, audits=audits, rows=rows, warnings=warnings, findings=top)


def framed(page: str, title: str) -> str:
    """For a notebook. A frame keeps the page's style apart from the notebook's."""
    style = "width:100%;height:44rem;border:1px solid #ccc"
    return f'<iframe title="{title}" sandbox style="{style}" srcdoc="{html.escape(page)}"></iframe>'


def save(path: Path, text: str) -> None:
    with storage.atomic(path) as draft:
        draft.write_text(text, encoding="utf-8", errors="replace")
