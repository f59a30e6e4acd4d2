import pytest

from tests.backends import BACKENDS, ops_interpreted


@pytest.fixture(params=BACKENDS)
def backend_device(request):
    """The device on which the public functions take this backend."""
    with ops_interpreted(request.param == "interpreter"):
        yield "cuda" if request.param == "cuda" else "cpu"
