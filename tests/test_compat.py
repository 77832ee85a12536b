"""Only `kstack._compat` uses the private names of other libraries."""

import ast
import subprocess
import sys

import pytest

from tests.helpers import ROOT


def private_imports(source):
    """The dotted names with a private part that some code imports from outside kstack."""
    paths = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            paths += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.level == 0:
            paths += [f"{node.module}.{alias.name}" for alias in node.names]
    return [
        path
        for path in paths
        if not path.startswith("kstack.")
        and any(part.startswith("_") and not part.endswith("__") for part in path.split("."))
    ]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("from sklearn.utils import Bunch, _safe_indexing", ["sklearn.utils._safe_indexing"]),
        ("def f():\n    from sklearn.tree._tree import Tree", ["sklearn.tree._tree.Tree"]),
        ("import pandas._libs as libs", ["pandas._libs"]),
        ("from kstack._typing import Array\nfrom numpy import __version__", []),
    ],
)
def test_private_imports_are_recognised(source, expected):
    assert private_imports(source) == expected


def test_no_other_module_imports_a_private_name():
    files = ROOT.glob("kstack/**/*.py")
    importers = [file for file in files if private_imports(file.read_text("utf-8"))]
    assert importers == [ROOT / "kstack" / "_compat.py"]


def test_importing_it_and_inspecting_an_estimator_load_no_heavy_library():
    script = """
import sys
import kstack._compat
assert "sklearn" not in sys.modules

from sklearn.linear_model import Ridge
from kstack import Model
from kstack.members import introspection
from kstack.tuning.spaces import built_in

built_in("ridge", Model(Ridge()))
introspection.has_trees(Ridge())
introspection.suits_threads(Ridge())
introspection.guess_seconds(Ridge(), 100, 3, 1)
print(sorted(sys.modules.keys() & {"catboost", "lightgbm", "xgboost", "sklearn.ensemble"}))
"""
    run = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert run.stdout.strip() == "[]", run.stderr
