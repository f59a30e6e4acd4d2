"""What serving compiles. Ops only plan here, except in the test on a GPU."""

from collections import Counter

import pytest
import torch
from torch import nn

import fastkern
from fastkern.mamba3 import Mamba3Cache, Mamba3Mixer
from fastkern.runtime import program
from tests.machine_code import GPUS, variants
from tests.mamba3.support import MIMO, make, tokens

ODD = {"d_model": 15, "d_state": 10, "headdim": 5, "ngroups": 3}
USUAL = {"d_model": 256, "is_outproj_norm": True}


@torch.no_grad()
def serve(mixer, batches=(1, 2, 4, 5, 17, 130)):
    """Every kind of call, on the slices that a server makes. The caches stay unread."""
    pool = mixer.empty_cache(max(batches) + 3)
    for batch in batches:
        for start, length in ((0, 1), (1, 2), (3, 17)):
            cache = Mamba3Cache(*(tensor[start : start + batch] for tensor in pool))
            u = tokens(mixer, batch, length)
            slots = torch.arange(start + batch, device=u.device)[start:]
            ends = [0] * start + list(range(0, batch * length + 1, length))
            for given in (None, cache) if batch < 100 else ():
                mixer(u, given)
                for dtype in (torch.int32, torch.int64):
                    offsets = torch.tensor(ends, dtype=dtype, device=u.device)[start:]
                    mixer(u.view(1, batch * length, -1), given, offsets)
            unaligned = nn.functional.pad(u[:, 0], (1, 0))[:, 1:]
            for token in (u[:, -1], u[:, -1:], unaligned, u[:, 0].T.contiguous().T):
                mixer.step(token, cache)
                mixer.step(token, pool, slots=slots)
            if batch < 100:
                mixer(u, cache, slots=slots.int(), padding_slot=0)


@pytest.mark.parametrize(
    ("config", "dtype", "arch", "count"),
    [
        (USUAL, torch.bfloat16, 90, 21),
        (USUAL, torch.float32, 120, 22),
        (MIMO, torch.float16, 86, 21),
        (ODD, torch.bfloat16, 90, 21),
    ],
    ids=["usual", "with a gate kernel", "MIMO", "odd"],
)
def test_nothing_compiles_after_warmup(config, dtype, arch, count):
    mixer = Mamba3Mixer(**config, dtype=dtype)
    with variants(GPUS[arch]) as warmed:
        fastkern.warmup(nn.Sequential(mixer), batch=range(1, 131), length=range(1, 8193))
    with variants(GPUS[arch]) as served:
        serve(mixer)
    assert served == warmed
    assert len(warmed) == count


def test_warmup_under_autocast():
    mixer = Mamba3Mixer(**MIMO)
    outside = mixer.empty_cache(1)
    with torch.autocast("cpu", torch.bfloat16):
        with variants() as warmed:
            mixer.warmup(batch=[1, 5], length=[1, 17])
        with variants() as served:
            serve(mixer, (1, 5))
            for slots in (None, torch.tensor([0])):
                mixer(tokens(mixer, 1, 2), outside, slots=slots)
                mixer.step(tokens(mixer, 1, 1), outside, slots=slots)
    assert served == warmed


def test_warmup_leaves_no_trace(device):
    mixer, calls = make(MIMO, device), Counter()
    mixer.in_proj.register_forward_hook(lambda *_: calls.update(["hook"]))
    before = [torch.get_rng_state(), *(parameter.clone() for parameter in mixer.parameters())]
    mixer.warmup(batch=[1, 8], length=[3])
    assert all(map(torch.equal, [torch.get_rng_state(), *mixer.parameters()], before))
    assert not calls


@pytest.mark.gpu
@pytest.mark.unsanitized
def test_no_kernel_is_loaded_after_warmup():
    mixer = make(USUAL, "cuda", torch.bfloat16)
    fastkern.warmup(mixer, batch=range(1, 131), length=range(1, 100))
    loaders = program._load_triton, program._load_cuda_cpp
    before = [loader.cache_info().misses for loader in loaders]
    serve(mixer)
    torch.cuda.synchronize()
    assert [loader.cache_info().misses for loader in loaders] == before
