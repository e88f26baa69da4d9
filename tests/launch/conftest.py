import json

import pytest


@pytest.fixture(autouse=True)
def _isolated_jobs_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SPANLOOM_JOBS", str(tmp_path / "my 100% jobs"))


@pytest.fixture
def cluster(tmp_path):
    """Return a function that writes a cluster file with the given sections, and returns its path."""

    def write(**sections):
        (tmp_path / "cluster.yaml").write_text(json.dumps(sections, default=str))
        return tmp_path / "cluster.yaml"

    return write
