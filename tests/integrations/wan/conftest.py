import importlib.util

import pytest
import torch

collect_ignore_glob = [] if importlib.util.find_spec("diffusers") else ["*.py"]


@pytest.fixture(autouse=True)
def without_tf32_or_gradients():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False), torch.no_grad():
        yield
