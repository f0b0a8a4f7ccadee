"""Self-contained HTML pages."""

import base64
import io
from typing import Any

from jaxmf.inference.chain import choose_number_format


def render_png(figure: Any) -> bytes:
    """Render a Matplotlib figure as PNG."""
    figure.savefig(image := io.BytesIO(), format="png", dpi=110, bbox_inches="tight")
    return image.getvalue()


def render_html(template: str, **values: Any) -> str:
    """Render the Jinja `template` with `values`, which are HTML-escaped."""
    import jinja2

    loader = jinja2.PackageLoader("jaxmf.pipeline")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
    environment.filters["like"] = lambda value, error: format(value, choose_number_format(error))
    environment.filters["base64"] = lambda image: base64.b64encode(image).decode()
    return environment.get_template(template).render(values)
