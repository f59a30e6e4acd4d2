import gc

import pytest
import torch


def pytest_collection_modifyitems(items):
    # These hold the longest tests, which at the end would leave the other workers idle.
    items.sort(key=lambda item: not item.nodeid.startswith(("tests/history", "tests/test_prop")))
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


def pytest_collection_finish():
    # Every full collection would walk the millions of objects that the imports made.
    gc.freeze()


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param
