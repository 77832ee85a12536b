from base64 import b64decode
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from matplotlib import pyplot
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from kstack import Average, KstackError
from tests.helpers import Broken, numeric, quiet_stack
from tests.report.stacks import AWKWARD, WEIGHTS, N, awkward, svg_texts, two_levels

SHARED = ["Leaderboard", "Scores", "Weights", "Errors of level 1"]


class Page(HTMLParser):
    """The tags of some HTML, its text by tag, and what it refers to."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.pieces, self.links = [], [], []
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.links += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        if data.strip():
            self.pieces.append((self.tags[-1], data))

    def text(self, *tags):
        return [text for tag, text in self.pieces if tag in tags or not tags]


def report_of(stack):
    return Page(stack.report().read_text("utf-8"))


@pytest.mark.parametrize(
    ("task", "options", "sections", "pictures"),
    [
        ("binary", {"sample_weight": WEIGHTS}, ["ROC curves", "Classes"], 5),
        ("binary", {"several": True}, ["ROC curves", "Classes"], 6),
        ("regression", {"metric": "rmsle"}, ["Residuals"], 4),
        (
            "regression",
            {"metric": "qwk", "y": numeric("multiclass", N)[1]},
            ["Residuals", "Classes"],
            5,
        ),
    ],
)
def test_the_page_holds_the_pictures_that_apply(task, options, sections, pictures):
    page = report_of(two_levels(task, **options)[0].run("blending", holdout=0.5))
    assert page.text("h2") == SHARED + sections
    assert [link.partition(",")[0] for link in page.links] == [
        "data:image/svg+xml;base64"
    ] * pictures
    assert pyplot.get_fignums() == []


def test_names_stay_text_in_the_page_its_pictures_and_a_notebook():
    stack = awkward().run()
    page, shown = report_of(stack), Page(stack._repr_html_())
    for html in (page, shown):
        assert not {"script", "i"} & set(html.tags)
        assert {*AWKWARD, "$<b>^$"} <= set(html.text("th"))
    assert page.text("title")[0].startswith("Final member '$<b>^$': logloss")
    assert set(AWKWARD) <= set(svg_texts(b64decode(page.links[0].partition(",")[2])))


def test_a_final_member_of_ranks_leaves_the_classes_to_the_best_other():
    stack = two_levels()[0].add_level({"ranks": Average(how="rank")}, level=2).run()
    matrix = svg_texts(b64decode(report_of(stack).links[-1].partition(",")[2]))
    assert any(text.startswith("line on ") for text in matrix)


def test_the_page_does_not_grow_with_the_rows():
    rng = np.random.RandomState(0)
    y = rng.rand(100_000) < 0.3
    stack = quiet_stack(np.zeros((len(y), 1)), target=y)
    for name in "ab":
        stack.add_predictions(1 / (1 + np.exp(1 - y - rng.randn(len(y)))), name=name)
    assert stack.report("deep/er/page.html").stat().st_size < 200_000


def test_a_refused_report_leaves_the_file_alone():
    stack = two_levels()[0]
    for name, message in [("report.html", r"Call run\(\)"), ("train.csv", r"must end in \.html")]:
        Path(name).write_text("as it was")
        with pytest.raises(KstackError, match=message):
            stack.report(name)
        assert Path(name).read_text() == "as it was"
    with pytest.raises(KstackError, match="Cannot write"):
        stack.run().report("train.csv/report.html")


def test_a_notebook_shows_a_stack_in_any_state_and_no_outdated_score():
    def shown():
        page = Page(stack._repr_html_())
        return "".join(page.text()), set(page.text("th")) & set(stack)

    X, y, _ = numeric()
    stack = quiet_stack(X, target=y)
    assert "add_level()" in shown()[0]
    stack.add_level({"a": LogisticRegression(), "b": LogisticRegression(C=0.01)})
    stack.add_level({"mean": Average()})
    assert "Level 2, on level 1: mean" in shown()[0]
    assert shown()[1] == set()

    stack.run()
    assert f"{roc_auc_score(y, stack['mean'].oof):.5f}" in shown()[0]
    assert "run()" not in shown()[0]
    assert shown()[1] == {"a", "b", "mean"}

    stack.add("b", Broken())
    assert "(b, mean). Call run()" in shown()[0]
    with pytest.raises(KstackError, match="no good"):
        stack.run()
    assert shown()[1] == {"a"}
