"""Renders a history as one HTML page that needs no script and no other file, or a launch's timeline as SVG."""

import functools
from collections import Counter
from typing import TYPE_CHECKING

from lightning_ft.report import timeline, wording
from lightning_ft.report.model import History, Launch

if TYPE_CHECKING:
    import jinja2

_COMMON_CAUSES = 8


def render_page(history: History, title: str) -> str:
    return _templates().get_template("page.html").render(history=history, title=title)


def render_timeline(launch: Launch) -> str:
    return _templates().get_template("timeline.svg").render(view=timeline.whole(launch), links=False)


def _common_causes(launch: Launch) -> list[tuple[str, int]]:
    return Counter(fault.cause for fault in launch.faults).most_common(_COMMON_CAUSES)


def _as_text(value: object) -> object:
    return wording.printable(value) if type(value) is str else value  # Jinja's own markup is a subclass of str.


@functools.cache
def _templates() -> "jinja2.Environment":
    import jinja2  # Here, so that `status` does not wait for it.

    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        finalize=_as_text,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    templates.globals |= {"timeline": timeline, "common_causes": _common_causes}
    helpers = (wording.duration, wording.moment, wording.stall, wording.percentage, wording.policy, wording.verdict)
    for helper in helpers:
        templates.filters[helper.__name__] = helper
    return templates
