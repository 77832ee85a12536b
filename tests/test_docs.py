"""The examples and recipes run, and the layout is as the docs say."""

import ast
import inspect
import re
import shutil
import sys
import traceback
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient
from sklearn.linear_model import Ridge

import kstack
from kstack.cli import main
from tests.helpers import ROOT, numeric, quiet_stack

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
    {"exceptions", "messages", "version", "_compat", "_pickling", "_tags", "_typing"},
    {"data", "scoring"},
    {"combiners"},
    {"members"},
    {"engine"},
    {"report"},
    {"io"},
    {"tuning"},
    {"stack", "estimators"},
    {"cli", "presets", "__init__", "__main__"},
]
HOMES = {
    "diskcache": "engine",
    "joblib": "engine",
    "distributed": "engine",
    "optuna": "tuning",
    "matplotlib": "report",
}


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


INTERNAL = {"from_competition", "dataset"}


def test_the_reference_has_every_public_name_with_its_arguments():
    page = (ROOT / "docs" / "reference.md").read_text("utf-8")
    verbs = {name for name in dir(kstack.Stack) if not name.startswith("_")}
    for owner, names in ((kstack, kstack.__all__), (kstack.Stack, verbs - INTERNAL)):
        for name in names:
            call = re.search(rf"[`.\n]{name}(?:\(([^`]*?)\)(?:`|\n)|`)", page)
            assert call, name
            if call[1]:
                own = inspect.signature(getattr(owner, name)).parameters
                listed = re.findall(r"(?:^|,\s+)\**(\w+)", call[1])
                assert set(listed) <= set(own), name
    assert all(option.opts[0] in page for option in main.commands["run"].params[1:])


def test_links_lead_somewhere():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]
                assert anchor in anchors, (page.name, path, anchor)


def test_one_fit_passes_through_few_modules_and_frames():
    modules, frames = set(), []

    def note(frame, event, _):
        if event == "call":
            modules.add(frame.f_globals.get("__name__", ""))
            if frame.f_code.co_qualname == "Ridge.fit":
                frames[:] = [one.f_globals["__name__"] for one, _ in traceback.walk_stack(frame)]

    X, y, X_test = numeric("regression")
    stack = quiet_stack(X, X_test, target=y, cache="cache").add_level([Ridge()])
    sys.setprofile(note)
    try:
        stack.run()
    finally:
        sys.setprofile(None)
    assert 0 < sum(name.startswith("kstack.") for name in frames) <= 8
    assert sum(name.startswith("kstack.") for name in modules) <= 20
