"""A stack's levels and tables as HTML, for a notebook and for the report."""

from collections.abc import Callable, Mapping
from functools import partial
from html import escape
from typing import Any

import pandas as pd

from kstack.engine.run import Plan
from kstack.messages import count, some
from kstack.problem.predictions import Predictions
from kstack.report.leaderboard import leaderboard


def score_text(score: float, digits: int = 5) -> str:
    """A score with enough digits to tell close members apart, on any scale.

    >>> score_text(0.912345678), score_text(28412.3456), score_text(0.00001234567)
    ('0.91235', '28,412.3', '1.2346e-05')
    """
    if abs(score) >= 10 ** (digits - 1):
        return f"{score:,.1f}"
    return f"{score:#,.{digits}g}".rstrip(".")


def in_notebook(plan: Plan, results: Mapping[str, Predictions]) -> str:
    """The levels, and the leaderboard of the members that are up to date."""
    # The classes keep Jupyter from reading what is between two dollar signs as a formula.
    options = 'class="tex2jax_ignore mathjax_ignore" style="max-height:40em;overflow:auto"'
    return (
        f"<div {options}>{overview(plan, results)}{board(plan, results) if results else ''}</div>"
    )


def overview(plan: Plan, results: Mapping[str, Predictions]) -> str:
    """The problem and the levels, with what has yet to be run."""
    holdout = f" on a holdout of {plan.holdout * 100:g}%" if plan.mode == "blending" else ""
    parts = [f"<p><b>Stack</b>: {escape(str(plan.problem))}; {plan.mode}{holdout}</p><ul>"]
    for number, level in plan.layout:
        sees = [some(level.inputs, 10) if level.inputs else f"level {number - 1}"]
        sees += ["the features"] * level.passthrough
        source = f", on {' and '.join(sees)}" if number > 1 else ""
        members = some(level.members, 10) or "no members"
        parts.append(f"<li><b>Level {number}</b>{escape(source)}: {escape(members)}</li>")
    parts.append("</ul>")
    if not plan.layout:
        parts.append("<p>No members yet. Call <code>add_level()</code>.</p>")
    elif waiting := [name for name in plan.layout.numbers if name not in results]:
        parts.append(
            f"<p>No results for {count(len(waiting), 'member')} of the stack as it is now "
            f"({escape(some(waiting))}). Call <code>run()</code>.</p>"
        )
    if skipped := [name for name in plan.whole.numbers if name not in plan.layout.numbers]:
        parts.append(f"<p>Left out for lack of time: {escape(some(skipped, 10))}.</p>")
    return "".join(parts)


def board(plan: Plan, results: Mapping[str, Predictions]) -> str:
    """The leaderboard, from the top level down so that a long one starts with the ensembles."""
    frame = leaderboard(results, plan.layout.numbers)
    frame = frame.sort_values("level", ascending=False, kind="stable")
    return table(
        frame,
        score=score_text,
        std=partial(score_text, digits=2),
        rows="{:,}".format,
        seconds="{:.2f}".format,
    )


def table(frame: pd.DataFrame, **formats: Callable[[Any], str]) -> str:
    """A frame with its text escaped, its numbers in ``formats``, and blanks for gaps."""
    return frame.rename_axis(index=None).to_html(formatters={**formats}, na_rep="", border=0)
