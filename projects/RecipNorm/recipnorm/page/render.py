"""Self-contained HTML: no script, and nothing to fetch."""

from typing import Any

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined


def render(package: str, template: str, **context: Any) -> str:
    """Fill one of ``<package>/templates``, which may extend page.html and import parts.html."""
    environment = Environment(
        loader=ChoiceLoader([PackageLoader(package), PackageLoader("recipnorm.page")]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template(template).render(context)
