"""What is stored never names the modules that kstack's code lives in."""

import pickletools
from pathlib import Path

import pytest

from kstack._tags import TAGS
from kstack.engine import fingerprint
from tests.released_stacks import TARGETS, make_stack, tune


def test_each_tag_is_unique_and_leads_to_its_code():
    for names in ([tag.name for tag in TAGS], [tag.location for tag in TAGS]):
        assert len(set(names)) == len(names)
    for tag in TAGS:
        if "<locals>" not in tag.location:
            found = tag.resolve()
            assert f"{found.__module__}:{found.__qualname__}" == f"kstack.{tag.location}"


@pytest.mark.parametrize("case", TARGETS)
def test_keys_and_saved_stacks_go_by_tags_alone(case, monkeypatch):
    hashed, stable_name = set(), fingerprint._stable_name
    monkeypatch.setattr(
        fingerprint, "_stable_name", lambda *name: hashed.add(name) or stable_name(*name)
    )
    stack = make_stack(case, "cache", small=case != "binary").run(keep_models=True)
    stack.save("stack.kstack")
    tune(stack, 1)
    ours = {f"{module}:{name}" for module, name in hashed if module.startswith("kstack")}
    assert len(ours) > 10
    assert ours <= {f"kstack.{tag.location}" for tag in TAGS}

    pickled = Path("stack.kstack").read_bytes().partition(b"\n")[2]
    texts = {text for _, text, _ in pickletools.genops(pickled) if isinstance(text, str)}
    assert "estimator wrapper" in texts
    assert [text for text in texts if text.startswith("kstack")] == []
