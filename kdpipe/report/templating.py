"""The Jinja environment of every page."""

import re

import jinja2

templates = jinja2.Environment(
    loader=jinja2.PackageLoader("kdpipe.report"),
    autoescape=jinja2.select_autoescape(["html"]),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
templates.filters["percent"] = lambda share: "" if share is None else f"{share:.1%}"
templates.filters["markdown"] = lambda text: re.sub(r"([\\`*_\[\]<>|&!#~])", r"\\\1", str(text))
