import os

import pytest

pytest.register_assert_rewrite("harness")
# With a worker on each core, OpenMP's threads would spin on the cores that the others need.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=["native", "python", "deferred"])
def mode(request):
    """Each way of capturing torch."""
    return request.param
