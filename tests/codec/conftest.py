import pytest

from tests.backends import BACKENDS, make_backend
from tests.codec import support


@pytest.fixture(params=BACKENDS)
def backend(request):
    return make_backend(request.param, support.DEFINITIONS, support.call)
