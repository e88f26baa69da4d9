"""Renders the HTML templates. Every value is escaped, and a page may load nothing and run only its one script."""

import base64
import hashlib
import unicodedata
from collections import Counter
from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from spanloom.reports import charts

_TEMPLATES = Path(__file__).with_name("templates")


def render_page(template: str, **variables: Any) -> str:
    return _environment().get_template(template).render(variables)


@cache
def _environment() -> Environment:
    loader = FileSystemLoader(_TEMPLATES)
    jinja = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    script = (_TEMPLATES / "filter.js").read_text(encoding="utf-8")
    script_hash = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()  # for Content-Security-Policy
    jinja.globals |= {"script": script, "script_hash": script_hash, "frame": charts}  # `frame` has the charts' sizes.
    jinja.filters["text_direction"] = _text_direction
    return jinja


def _text_direction(text: str) -> str:
    """Return "rtl" if over a third of the letters run right to left. Browsers would go by any English prefix."""
    bidi_classes = Counter(map(unicodedata.bidirectional, text[:200]))
    return "rtl" if bidi_classes["R"] + bidi_classes["AL"] > bidi_classes["L"] / 2 else "ltr"
