import subprocess
import sys

import pytest
import torch

from fastkern import codec, pruning
from fastkern.codec import search
from fastkern.runtime import autocast, registry

ON_LAZY_TENSORS = """
import torch._lazy.ts_backend
import fastkern
from fastkern.runtime import registry

def lazy(value):
    if isinstance(value, list):
        return [lazy(item) for item in value]
    return value.to("lazy") if isinstance(value, torch.Tensor | torch.nn.Module) else value

torch._lazy.ts_backend.init()
torch.set_grad_enabled(False)
for entry in registry.entries():
    try:
        entry.function(*map(lazy, entry.arguments(registry.TensorFactory(entry.dtypes[0], "cpu"))))
    except ValueError as refusal:
        print(entry.name, refusal)
"""


@pytest.mark.slow
def test_every_op_refuses_lazy_tensors():
    run = subprocess.run([sys.executable, "-c", ON_LAZY_TENSORS], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    refusals = run.stdout.splitlines()
    assert [line.split()[0] for line in refusals] == [entry.name for entry in registry.entries()]
    assert all(
        line.endswith("must be on a device that runs eagerly, got lazy:0") for line in refusals
    )


@pytest.mark.parametrize("kind", ["cpu", "meta", "lazy", "vulkan", "privateuseone"])
def test_autocast_can_be_suspended_on_any_device(kind):
    device = torch.device(kind)
    with torch.autocast("cpu"):
        assert autocast.is_enabled(device) == (kind == "cpu")
        with autocast.suspended(device):
            assert not autocast.is_enabled(device)
        assert torch.is_autocast_enabled("cpu")


def test_the_references_need_no_autocast():
    layer = codec.QuantizedLinear.from_linear(torch.nn.Linear(256, 16), 4, progress=False)
    layer, x = layer.to("meta"), torch.empty(2, 5, 256, device="meta")
    assert codec.reference.packed_linear(x, *layer.packed, None).shape == (2, 5, 16)
    assert search.beam_search(x.view(-1, 8), layer.codebooks, 2).shape == (4, 320)
    kept = torch.empty(2, 3, dtype=torch.int64, device="meta")
    assert pruning.sparse_vision_attn(x, x, kept, use_triton=False).shape == (2, 3, 5)
