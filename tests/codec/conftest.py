import pytest

from tests.backends import BACKENDS, make_backend
from tests.codec import support
from tests.machine_code import H100


@pytest.fixture(params=BACKENDS)
def backend(request):
    return make_backend(request.param, support.DEFINITIONS, support.call, gpu=H100)
