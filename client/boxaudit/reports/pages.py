"""Fills the templates. Every value is escaped, so a class or file name cannot become markup."""

from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined


def render(template: str, **values: Any) -> str:
    templates = Environment(loader=PackageLoader("boxaudit.reports"), autoescape=True, undefined=StrictUndefined)
    return templates.get_template(template).render(values)
