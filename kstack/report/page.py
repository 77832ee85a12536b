"""The report: one page that holds its own pictures, runs no script and fetches nothing."""

import warnings
from base64 import b64encode
from collections.abc import Callable, Iterator
from functools import partial
from html import escape
from io import BytesIO
from pathlib import Path

from matplotlib import style
from matplotlib.figure import Figure

from kstack._typing import FilePath
from kstack.data.writers import written_atomically
from kstack.engine.results import Results
from kstack.exceptions import KstackError
from kstack.messages import count
from kstack.report import html
from kstack.report.plots import Plots
from kstack.report.tables import best_first, classification_report
from kstack.scoring.predictions import Predictions

_MAX_TARGETS = 6
#: Text stays text, so that it can be set in any script by the browser's own fonts.
_SVG = {"svg.fonttype": "none", "svg.hashsalt": "kstack"}
_PAGE = """<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
 content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>{title}</title>
<style>
body {{ font: 15px/1.5 system-ui, sans-serif; color: #222; background: #fff; max-width: 70em;
  margin: 2em auto; padding: 0 1.5em; overflow-wrap: break-word }}
h1 {{ font-size: 1.6em }}
h2 {{ font-size: 1.2em; margin-top: 2em; border-bottom: 1px solid #ddd }}
section {{ overflow-x: auto }}
img {{ max-width: 100%; vertical-align: top }}
table {{ border-collapse: collapse; font-variant-numeric: tabular-nums; margin: 1em 0 }}
th, td {{ padding: .2em .7em; text-align: right; vertical-align: top }}
tbody tr:nth-child(odd) {{ background: #f4f5f7 }}
tbody th {{ max-width: 22em; font-weight: 600 }}
tbody th, .long tr > :last-child {{ text-align: left }}
.long {{ max-height: 36em; width: fit-content; max-width: 100%; overflow: auto }}
.long thead th {{ position: sticky; top: 0; background: #fff }}
.absent {{ color: #666 }}
</style></head><body>
<h1>{title}</h1>
{body}
</body></html>
"""


def check_report_path(path: FilePath) -> None:
    """Raise unless the path ends in .html, so that no other kind of file is overwritten."""
    if Path(path).suffix.lower() not in (".html", ".htm"):
        raise KstackError(f"The report is a web page, so {path} must end in .html.")


def write_report(results: Results, path: FilePath) -> Path:
    """Write the page."""
    check_report_path(path)
    members = list(results.select().values())
    final = results.final
    title = f"Final member '{final.name}'"
    if final.scorable:
        title += f": {final.dataset.metric.name} {html.score_text(final.score)}"
    with written_atomically(path) as draft:
        sections = (
            f"<section><h2>{name}</h2>{content}</section>"
            for name, content in _sections(results, members)
        )
        body = "\n".join([html.overview(results), *sections])
        draft.write_text(_PAGE.format(title=escape(title), body=body), "utf-8")
    return Path(path).expanduser()


def _sections(results: Results, members: list[Predictions]) -> Iterator[tuple[str, str]]:
    """The heading and the HTML of each section that applies."""
    dataset, plot = results.dataset, Plots(lambda: results)
    yield "Leaderboard", f'<div class="long">{html.leaderboard_table(results)}</div>'
    yield "Scores", _picture(plot.scores, "Scores by member")
    if any(member.weights is not None for member in members):
        yield "Weights", _picture(plot.weights, "Weights by member")
    if len(results.levels[1].members) > 1:
        yield "Errors of level 1", _picture(partial(plot.correlations, 1), "Correlations of errors")
    if dataset.task != "regression":
        yield "ROC curves", _picture(plot.roc, "ROC curves")

    def by_target(draw: Callable[..., object], description: str) -> str:
        shown, rest = dataset.targets[:_MAX_TARGETS], dataset.targets[_MAX_TARGETS:]
        pictures = "".join(
            _picture(partial(draw, target=target.name), description) for target in shown
        )
        if rest:
            pictures += _absent(f"Not drawn: {count(len(rest), 'more target')}.")
        return pictures

    if dataset.task == "regression":
        yield "Residuals", by_target(plot.residuals, "Residuals")
    classifiers = [
        member for member in (results.final, *best_first(members)) if member.names_classes
    ]
    if dataset.targets[0].classes is not None and classifiers:
        matrices = by_target(
            partial(plot.confusion_matrix, classifiers[0].name), "Confusion matrix"
        )
        yield "Classes", matrices + _classification_table(classifiers[0])


def _picture(draw: Callable[..., object], description: str) -> str:
    """A plot as an inline image, or the reason why it cannot be drawn."""
    file = BytesIO()
    with style.context(["default", _SVG]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        # Not pyplot's, so that no window opens and no notebook shows it.
        figure = Figure(layout="constrained")
        try:
            draw(ax=figure)
        except KstackError as error:
            return _absent(str(error))
        figure.savefig(file, format="svg", dpi=130, bbox_inches="tight", metadata={"Date": None})
    source = f"data:image/svg+xml;base64,{b64encode(file.getvalue()).decode()}"
    return f'<img alt="{description}" src="{source}">'


def _classification_table(member: Predictions) -> str:
    try:
        frame = classification_report(member)
    except KstackError as error:
        return _absent(str(error))
    formats = dict.fromkeys(["precision", "recall", "f1"], "{:.4f}".format)
    support = "{:,.0f}".format if member.dataset.weights is None else html.score_text
    return html.table(frame, **formats, support=support)


def _absent(reason: str) -> str:
    return f'<p class="absent">{escape(reason)}</p>'
