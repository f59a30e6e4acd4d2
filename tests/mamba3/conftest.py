import pytest
import torch

from tests.backends import BACKENDS, ops_interpreted


@pytest.fixture(params=BACKENDS)
def backend_device(request):
    """The device on which the mixer takes this backend, with gradients off."""
    with ops_interpreted(request.param == "interpreter"), torch.no_grad():
        yield "cuda" if request.param == "cuda" else "cpu"
