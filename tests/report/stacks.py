"""Small stacks to draw, and ways to read a picture."""

import io
from xml.etree import ElementTree

import numpy as np
import pandas as pd
from matplotlib import rc_context
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

from kstack import BestWeights
from tests.helpers import numeric, quiet_stack

N = 300
#: Uneven, and zero for some rows.
WEIGHTS = np.random.RandomState(3).choice([0, 0.5, 1, 4], N)
AWKWARD = ["_hidden", r"$\nosuch{x}$", "<script>alert(1)</script>", 'a&b "c" {d}']


def two_levels(task="binary", *, several=False, y=None, X=None, **options):
    features, own, _ = numeric(task, N)
    X = features if X is None else X
    y = own if y is None else y
    if several:
        other = np.exp(X["c"] + X["d"] / 2) if task == "regression" else X["c"] + X["d"] ** 3 > 1
        y = pd.DataFrame({"first": y, "second": other.astype(y.dtype)})
    if task == "regression":
        members = {"line": Ridge(), "tree": DecisionTreeRegressor(max_depth=3)}
    else:
        members = {"line": LogisticRegression(), "tree": DecisionTreeClassifier(max_depth=3)}
    stack = quiet_stack(X, target=y, **options)
    return stack.add_level(members).add_level({"blend": BestWeights()}), np.asarray(y)


def awkward():
    """A stack whose members, classes and target have names that mean something somewhere."""
    X, y, _ = numeric("multiclass", N)
    target = pd.Series(np.array(AWKWARD)[y], name="$<i>$")
    stack = quiet_stack(X[["a", "b"]].set_axis(["$x_$", "_y"], axis=1), target=target)
    stack.add_level({name: LogisticRegression(C=10.0**-k) for k, name in enumerate(AWKWARD)})
    return stack.add_level({"$<b>^$": BestWeights()})


def texts(ax):
    """Each piece of text in a picture, as it is rendered."""
    file = io.BytesIO()
    with rc_context({"svg.fonttype": "none"}):
        ax.figure.savefig(file, format="svg")
    return svg_texts(file.getvalue())


def svg_texts(svg):
    return ["".join(node.itertext()) for node in ElementTree.fromstring(svg).findall(".//{*}text")]


def rows_of(ax):
    return [label.get_text() for label in ax.get_yticklabels()]
