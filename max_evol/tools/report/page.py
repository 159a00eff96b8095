"""report.html: one page that needs no script, font or network."""

import jinja2

from max_evol.tools.report import tpu, wording
from max_evol.tools.report.result import Result


def render(result: Result, code: str | None) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=wording.printable,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    template = environment.get_template("report.html.jinja")
    return template.render(result=result, code=code, wording=wording, tpu=tpu)
