"""Audits and studies as HTML pages. Every value is escaped, and pictures are inline."""

import functools
from typing import Any

import jinja2
from jinja2 import TemplateError

from kerascov.report import wording

__all__ = ["TemplateError", "render"]


@functools.cache
def template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("kerascov.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "percent": lambda share: "n/a" if share is None else f"{share:.1%}",
        "commas": lambda count: f"{count:,}",
        "figure": lambda value: (
            "n/a" if value is None else f"{value:,.0f}" if 999 < abs(value) < 1e7 else f"{value:.3g}"
        ),
    }
    return environment.get_template(name)


def render(record: dict[str, Any], before: dict[str, Any] | None, warnings: list[str]) -> str:
    audits = [("Before", before), ("After", record)] if before else [("", record)]
    return template("page.html").render(audit=record, audits=audits, warnings=warnings, wording=wording)
