"""A stack's levels and tables as HTML, for a notebook and for the report."""

from collections.abc import Callable
from functools import partial
from html import escape

import pandas as pd

from kstack.engine.results import Results
from kstack.messages import count, some
from kstack.report.leaderboard import leaderboard


def score_text(score: float, digits: int = 5) -> str:
    """A score with enough digits to tell close members apart, on any scale.

    >>> score_text(0.912345678), score_text(28412.3456), score_text(0.00001234567)
    ('0.91235', '28,412.3', '1.2346e-05')
    """
    if abs(score) >= 10 ** (digits - 1):
        return f"{score:,.1f}"
    return f"{score:#,.{digits}g}".rstrip(".")


def in_notebook(results: Results) -> str:
    """The levels, and the leaderboard of the members that are up to date."""
    # The classes keep Jupyter from reading what is between two dollar signs as a formula.
    options = 'class="tex2jax_ignore mathjax_ignore" style="max-height:40em;overflow:auto"'
    scores = leaderboard_table(results) if results.predictions else ""
    return f"<div {options}>{overview(results)}{scores}</div>"


def overview(results: Results) -> str:
    """The dataset and the levels, with what has yet to be run."""
    definition, levels = results.definition, results.levels
    holdout = ""
    if definition.mode == "blending":
        holdout = f" on a holdout of {definition.holdout * 100:g}%"
    parts = [
        f"<p><b>Stack</b>: {escape(str(definition.dataset))}; {definition.mode}{holdout}</p><ul>"
    ]
    for number, level in levels:
        sees = [some(level.inputs, 10) if level.inputs else f"level {number - 1}"]
        if level.passthrough:
            sees.append("the features")
        source = f", on {' and '.join(sees)}" if number > 1 else ""
        if definition.is_nested(number):
            source += ", nested"
        members = some(level.members, 10) or "no members"
        parts.append(f"<li><b>Level {number}</b>{escape(source)}: {escape(members)}</li>")
    parts.append("</ul>")
    if not levels:
        parts.append("<p>No members yet. Call <code>add_level()</code>.</p>")
    elif waiting := [name for name in results if name not in results.predictions]:
        parts.append(
            f"<p>No results for {count(len(waiting), 'member')} of the stack as it is now "
            f"({escape(some(waiting))}). Call <code>run()</code>.</p>"
        )
    if skipped := results.skipped:
        parts.append(f"<p>Left out for lack of time: {escape(some(skipped, 10))}.</p>")
    return "".join(parts)


def leaderboard_table(results: Results) -> str:
    """The leaderboard, from the top level down so that a long one starts with the ensembles."""
    frame = leaderboard(results.predictions, results.levels.numbers)
    frame = frame.sort_values("level", ascending=False, kind="stable")
    return table(
        frame,
        score=score_text,
        std=partial(score_text, digits=2),
        rows="{:,}".format,
        seconds="{:.2f}".format,
    )


def table(frame: pd.DataFrame, **formats: Callable[..., str]) -> str:
    """A frame with its text escaped, its numbers in ``formats``, and blanks for missing values."""
    return frame.rename_axis(index=None).to_html(formatters={**formats}, na_rep="", border=0)
