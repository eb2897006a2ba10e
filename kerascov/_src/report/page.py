"""Audits, comparisons and studies as HTML pages or Markdown. Every value is escaped, and pictures are inline."""

import functools
import html
import json
import re
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
from markupsafe import Markup

from kerascov._src.core import storage
from kerascov._src.core.errors import InputError
from kerascov._src.report import terms, weak_classes, wording
from kerascov._src.report.changes import Judgement
from kerascov._src.report.record import Record, every_section
from kerascov._src.report.sections import Columns, Section

_SUFFIXES = (".html", ".md", ".json", ".csv")
_MACROS = '{% import "charts.html" as charts %}{% from "gallery.html" import gallery %}'


class Drawn(NamedTuple):
    title: str
    about: Markup
    place: str
    columns: list[tuple[str, Markup]]  # each under the label of its audit


def template(name: str) -> jinja2.Template:
    return _environment(name.endswith(".html")).get_template(name)


@functools.cache
def _environment(for_html: bool) -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("kerascov._src.report"),
        autoescape=for_html,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {"wording": wording, "terms": terms, "weak_classes": weak_classes}
    environment.filters |= {
        "percent": wording.percent,
        "commas": lambda count: "n/a" if count is None else f"{count:,}",
        "figure": lambda value: (
            "n/a" if value is None else f"{value:,.0f}" if 999 < abs(value) < 1e7 else f"{value:.3g}"
        ),
        "image": lambda encoded: f"data:image/{'jpeg' if encoded.startswith('/9j/') else 'png'};base64,{encoded}",
        "text": _as_markdown,
    }
    return environment


def _as_markdown(text: Any) -> str:
    """On one line, with no markup. The joiner keeps a host from making a mention or a link of "@name" or "#17"."""
    escaped = re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", " ".join(str(text).split()))
    return re.sub(r"@|#|:(?=//)|(?<=www)\.", "\\g<0>\u2060", escaped)


def render(name: str, record: Record, before: Record | None, since: Judgement | None, result: Any) -> str:
    """An audit, with what changed `since` the one `before`. `result` has its status, reasons and warnings."""
    audits = [("Before", before.head_like(record)), ("After", record)] if before else [("", record)]
    drawn = [_drawn(section, audits) for section in every_section() if section.title and name.endswith(".html")]
    return template(name).render(
        audit=record,
        audits=audits,
        since=since,
        result=result,
        warnings=result.warnings,
        findings=wording.top_findings(record, since),
        sections=list(filter(None, drawn)),
    )


@functools.cache
def _compiled(source: str) -> jinja2.Template:
    return _environment(True).from_string(_MACROS + source)


def _drawn(section: type[Section], audits: list[tuple[str, Record]]) -> Drawn | None:
    def filled(source: str, audit: Record) -> Markup:
        text = _compiled(source).render(section=getattr(audit, section.key), audit=audit, audits=showing)
        return Markup(text.strip())

    is_shown = _environment(True).compile_expression(section.shown_if)
    if not (
        showing := [(label, one) for label, one in audits if is_shown(section=getattr(one, section.key), audit=one)]
    ):
        return None
    latest, absent = showing[-1][1], Markup("<p>{}</p>").format(section.absent)
    if section.together:
        columns = [("", filled(section.template, latest))]
    else:
        columns = [
            (label, filled(section.template, one) if (label, one) in showing else absent) for label, one in audits
        ]
    return Drawn(section.title, Markup(" ".join(filled(section.about, latest).split())), section.place, columns)


def framed(page: str, title: str) -> str:
    """For a notebook. A frame keeps the page's style apart from the notebook's."""
    style = "width:100%;height:44rem;border:1px solid #ccc"
    return f'<iframe title="{title}" sandbox style="{style}" srcdoc="{html.escape(page)}"></iframe>'


def checked_path(path: storage.PathLike, what: str) -> Path:
    if Path(path).suffix.lower() not in _SUFFIXES:
        raise InputError(f"{what} is saved as {', '.join(_SUFFIXES)}; got {Path(path).name!r}.")
    return Path(path)


def save_report(path: Path, report: Any, examples: bool, table: Columns) -> Path:
    """An audit or a comparison, in the form that the suffix asks for."""
    if (suffix := path.suffix.lower()) == ".csv":
        storage.save_table(path, table)
    elif suffix == ".json":
        save(path, json.dumps(report.to_dict(examples), allow_nan=False))
    else:
        save(path, report.to_html() if suffix == ".html" else report.to_markdown())
    return path


def save(path: Path, text: str) -> None:
    with storage.atomic(path) as draft:
        draft.write_text(text, encoding="utf-8", errors="replace")
