"""The jinja2 templates in codegen/."""

import jinja2

from pytile.resources import CODEGEN

_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.FileSystemLoader(CODEGEN),
    autoescape=jinja2.select_autoescape(["html.j2"]),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)


def render(name: str, **values: object) -> str:
    return _ENVIRONMENT.get_template(name).render(values)
