import pytest

from fastkern.activation.planning import tiles
from tests.activation import support
from tests.backends import BACKENDS, make_backend


@pytest.fixture(params=BACKENDS)
def backend(request):
    return make_backend(request.param, support.DEFINITIONS, support.call)


@pytest.fixture
def few_blocks(backend, monkeypatch):
    """The interpreter's time goes by blocks, and the arithmetic does not depend on the tile."""
    if backend.device == "cpu":
        monkeypatch.setattr(tiles, "choose_tile", lambda *_: tiles.Tile(32, 64))
