"""The examples and recipes run, and the layout is as the docs say."""

import ast
import re
import shutil
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from tests.helpers import ROOT

EXAMPLE = re.compile(r"```python\n(.*?)```", re.DOTALL)
PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if EXAMPLE.search(page.read_text("utf-8"))
]


@pytest.fixture(autouse=True)
def _demo_data(_in_a_scratch_folder):
    shutil.copytree(ROOT / "data", "data")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_examples_run(page):
    namespace = {"__name__": "__main__"}
    for example in EXAMPLE.findall(page.read_text("utf-8")):
        exec(example, namespace)
    assert namespace["stack"].leaderboard()["score"].notna().all()


def test_in_a_notebook_an_edited_cell_refits_only_its_member_under_a_progress_bar():
    define = "class Mine(Ridge):\n    def predict(self, X): return helper(super().predict(X))"
    run = (
        "mine, plain = (stack.add_level([Mine(), Ridge()]).run()['mine'], stack['ridge'])\n"
        "print(mine.source, plain.source, round(max(mine.oof - plain.oof)))"
    )
    cells = [
        "from sklearn.linear_model import Ridge\nfrom kstack import Stack",
        "stack = Stack.from_folder('data/diabetes', n_jobs=2)",
        *("def helper(x): return x + 1", define, run),
        *(define, run),
        *("def helper(x): return x + 2", run),
    ]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
    NotebookClient(notebook, timeout=120, resources={"metadata": {"path": Path.cwd()}}).execute()
    outputs = [cell.outputs for cell in notebook.cells if cell.source == run]
    first, second, third = ("".join(output.text for output in own) for own in outputs)
    assert {output.name for own in outputs for output in own} == {"stdout"}
    assert "10/10" in first
    assert first.endswith("fitted fitted 1\n")
    assert second.endswith("cached cached 1\n")
    assert "Fitting 'mine' again: its code changed." in third
    assert third.endswith("fitted cached 2\n")


LAYERS = [
    {"messages", "version"},
    {"problem"},
    {"models", "combiners"},
    {"engine"},
    {"exchange", "report", "tuning"},
    {"results"},
    {"stack"},
    {"cli", "autopilot", "presets", "estimators", "__init__", "__main__"},
]
HOMES = {"diskcache": "engine", "joblib": "engine", "optuna": "tuning", "matplotlib": "report"}


def test_imports_point_down():
    height = {name: k for k, layer in enumerate(LAYERS) for name in layer}
    wrong = []
    for file in ROOT.glob("kstack/**/*.py"):
        home = file.relative_to(ROOT / "kstack").parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                top, *rest = (getattr(node, "module", None) or node.names[0].name).split(".")
                upward = top == "kstack" and height[(*rest, "__init__")[0]] > height[home]
                if upward or HOMES.get(top, home) != home:
                    wrong.append((file.name, ast.unparse(node)))
    assert wrong == []
