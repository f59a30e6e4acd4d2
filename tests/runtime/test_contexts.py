"""Kernels run in the caller's CUDA context, in order with PyTorch's own work."""

import subprocess
import sys

import pytest

# A context outlives its test, so each has a process of its own.
IN_A_GREEN_CONTEXT = """
import sys, torch
from torch.cuda.green_contexts import GreenContext
from fastkern import activation, codec, pruning
from fastkern.runtime import native

if sys.argv[1] == "Python":
    native.module = lambda: None
dense = torch.nn.Linear(4096, 64, device="cuda", dtype=torch.half)
layer = codec.QuantizedLinear.from_linear(dense, 4, progress=False)
calls = activation.silu_and_mul, codec.fwht, layer, lambda x: pruning.pack_varlen_batch([x, x])[0]
values = torch.randn(1, 4096, device="cuda").half()
x = torch.empty_like(values)
for call in calls[: int(sys.argv[2])]:
    call(values)
torch.cuda.synchronize()

context = GreenContext.create(num_sms=32, device_id=0)
context.set_context()
found = []
for call in calls * 3:
    x.zero_()
    torch.cuda._sleep(20_000_000)
    x.copy_(values)
    found.append(call(x))
    torch.cuda.synchronize()
context.pop_context()
for result, call in zip(found, calls * 3):
    torch.testing.assert_close(result, call(values), rtol=0, atol=0)
"""


@pytest.mark.gpu
@pytest.mark.unsanitized
@pytest.mark.parametrize("known_calls", [0, 4], ids=["first call", "later call"])
@pytest.mark.parametrize("launcher", ["C++", "Python"])
def test_a_green_context_orders_kernels_after_its_earlier_work(launcher, known_calls):
    command = [sys.executable, "-c", IN_A_GREEN_CONTEXT, launcher, str(known_calls)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
