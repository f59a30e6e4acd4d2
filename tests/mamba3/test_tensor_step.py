"""The step on tensor cores, against float64: in the emulator and on a GPU."""

import pytest
import torch

from fastkern.mamba3 import ops
from tests.backends import interpreter
from tests.machine_code import GPUS, check_launch, planned
from tests.mamba3.support import assert_result, make, slow, tokens, truth

MIMO = {"d_model": 64, "is_mimo": True}


@pytest.mark.parametrize("backend", ["emulator", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    "config",
    [
        MIMO,
        slow(MIMO | {"mimo_rank": 2, "a_activation": "softplus"}),
        slow(MIMO | {"mimo_rank": 3, "ngroups": 2, "rope_fraction": 1.0}),
    ],
    ids=["MIMO", "rank 2", "rank 3"],
)
@torch.no_grad()
def test_steps_of_some_slots(backend, config):
    device = "cuda" if backend == "cuda" else "cpu"
    mixer = make(config, device, torch.bfloat16)
    u, slots = tokens(mixer, 5, 5), torch.tensor([2, -1, 0, 9, 3], device=device)
    pool = mixer(u[:, :3], mixer.empty_cache(4), slots=slots)[1]

    def steps():
        return torch.cat([mixer.step(t, pool, slots=slots)[0] for t in u[:, 3:].split(1, 1)], 1)

    if backend == "cuda":
        y = steps()
    else:
        with interpreter().every_op() as launched:
            y = steps()
        assert "tensor_step.cu" in {launch.name for launch in launched}
    exact, state = truth(mixer, u[::2])
    assert_result((y[::2], pool[slots[::2]]), (exact[:, 3:], state))
    assert not y[1::2].any()
    assert not any(each.any() for each in pool[1])


@pytest.mark.slow
@pytest.mark.parametrize("arch", GPUS)
def test_it_does_not_spill(arch):
    mixer = make(MIMO, "cpu", torch.bfloat16)
    projected = torch.empty(1, mixer.sizes.width, dtype=torch.bfloat16)
    inputs = *mixer._layer(), projected, None, None, *mixer.empty_cache(1)
    for launch in planned(ops.STEP, GPUS[arch], *inputs):
        assert launch.kernel.name == "tensor_step.cu"
        check_launch(launch, GPUS[arch])
