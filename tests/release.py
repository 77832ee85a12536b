"""The released kstack, to check what an upgrade does to the things that users have stored."""

import os
import pickle
import shutil
import subprocess
import textwrap
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import pytest

from tests.helpers import ROOT, run_script

COMMIT = "fa2029f"
RUN_STACKS = """
import pickle
results = {
    (case, name): (stack[name].source, stack[name].oof, stack[name].test)
    for case, stack in ((case, stack.run()) for case, stack in stacks(%r).items())
    for name in stack
}
with open("results.pickle", "wb") as file:
    pickle.dump(results, file)
"""


class Release:
    def __init__(self, folder):
        self.folder = folder
        archive = folder / "release.zip"
        command = ["git", "-C", ROOT, "archive", "-o", archive, COMMIT, "kstack"]
        if not shutil.which("git") or subprocess.run(command, capture_output=True).returncode:
            pytest.skip("the release is not in this copy's history")
        with ZipFile(archive) as files:
            files.extractall(folder)

    def run(self, code):
        """Run a script on the release, and return what it printed."""
        return _run(code, self.folder)

    def refitted_members(self, code):
        """The (case, member) pairs that an upgrade fits again.

        ``code`` defines ``stacks(cache)``, which returns stacks by case. Each member must be
        fitted again if its numbers have changed since the release, and otherwise be a hit.
        """
        code = textwrap.dedent(code)
        old = _results(code, self.folder, "cache")
        upgraded, new = _results(code, ROOT, "cache"), _results(code, ROOT, None)
        for member, (source, *arrays) in upgraded.items():
            assert _equal(arrays, new[member][1:]), f"{member} is stale"
            if source == "fitted":
                assert not _equal(arrays, old[member][1:]), f"{member} was fitted needlessly"
        return {member for member, (source, *_) in upgraded.items() if source == "fitted"}


def _run(code, package_folder):
    check = f"import kstack\nassert kstack.__file__.startswith({str(package_folder)!r})\n"
    environment = {**os.environ, "PYTHONPATH": str(package_folder)}
    done = run_script(check + textwrap.dedent(code), env=environment)
    assert done.returncode == 0, done.stderr
    return done.stdout


def _results(code, package_folder, cache):
    _run(code + RUN_STACKS % cache, package_folder)
    return pickle.loads(Path("results.pickle").read_bytes())


def _equal(arrays, others):
    return all(
        one is other or np.array_equal(one, other, equal_nan=True)
        for one, other in zip(arrays, others, strict=True)
    )
