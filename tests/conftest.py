import multiprocessing

import pytest

pytest.register_assert_rewrite("harness")

# A fresh process for each watched program, at the cost of one import of torch.
multiprocessing.set_forkserver_preload(["torch", "torch._dynamo", "transformers.modeling_utils", "pytest"])


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=["native", "python", "deferred"])
def mode(request):
    """Each way of capturing torch."""
    return request.param
