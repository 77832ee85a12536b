import pytest
from hypothesis import HealthCheck, settings

from tests.release import Release

settings.register_profile(
    "quick",
    max_examples=40,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    """Runs scripts on kstack 0.1.0, which is taken from the repository's history."""
    return Release(tmp_path_factory.mktemp("release"))
