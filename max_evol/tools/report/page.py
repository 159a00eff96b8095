"""report.html: one page that needs no script, font or network."""

import jinja2

from max_evol.tools.report import charts, launch_times, listings, scope, tpu, wording
from max_evol.tools.report.result import Result
from max_evol.tools.report.run_history import RunHistory, timeline


def render(result: Result, code: str | None, history: RunHistory) -> str:
    """Return the HTML of a run's report."""
    environment = _environment()
    environment.globals.update(wording=wording, listings=listings, scope=scope, tpu=tpu)
    roofline = result.timing and charts.roofline(result.timing, history.candidates)
    winner = history.lineage[-1].candidate.key if history.lineage else None
    return environment.get_template("report.html.jinja").render(
        result=result,
        code=code,
        history=history,
        launch_times=launch_times,
        charts=[each for each in (roofline, charts.progress(result, history.candidates)) if each],
        heat=result.search and charts.heat_map(history.candidates, winner),
        timeline=list(timeline(result, history)),
    )


def render_library(library: object) -> str:
    """Return the HTML of the page that links to the report of each of a library's launchers."""
    return _environment().get_template("library.html.jinja").render(library=library)


def _environment() -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_shown,
        trim_blocks=True,
        lstrip_blocks=True,
    )


def _shown(value: object) -> object:
    """Make a value printable, unless it is a macro's output, which has been through here."""
    return value if hasattr(value, "__html__") else wording.printable(value)
