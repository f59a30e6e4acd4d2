"""The NKI kernel under our stand-in, and in AWS's simulator or on a device where they exist."""

import importlib
import importlib.util
import os
import subprocess
import sys

import pytest
import torch

from benchmarks.harness import machine
from benchmarks.harness.neuron import without_fallback
from benchmarks.simulators import nki_standin
from fastkern.mamba3 import Mamba3Mixer, NeuronMamba3Mixer
from tests.mamba3.support import (
    GOLDEN_CASES,
    MIMO,
    SISO,
    assert_near,
    assert_result,
    both_kinds,
    decoded,
    golden,
    make,
    tokens,
    truth,
)

without_sdk = pytest.mark.skipif(
    bool(importlib.util.find_spec("nki")), reason="AWS's SDK is present"
)


@pytest.fixture(params=["stand-in", "stand-in on two cores", "simulator", "device"])
def neuron(request, monkeypatch):
    """The device whose tensors take the Neuron path."""
    if request.param.startswith("stand-in"):
        with nki_standin.as_neuron(2 if "two" in request.param else 1):
            yield "cpu"
    elif request.param == "simulator":
        if "NEURON_PLATFORM_TARGET_OVERRIDE" not in os.environ:
            pytest.importorskip("nki.isa")
        kernel = importlib.import_module(nki_standin.KERNEL_MODULE)
        simulated = kernel.nki.simulate(kernel.scan_kernel)

        def on_tensors(*tensors):
            results = simulated(*(tensor.detach().numpy() for tensor in tensors))
            return tuple(map(torch.as_tensor, results))

        monkeypatch.setattr(kernel, "scan_kernel", on_tensors)
        monkeypatch.setattr("fastkern.mamba3.neuron.mixer.DEVICE_TYPES", ("cpu",))
        yield "cpu"
    elif machine.has_neuron():
        with without_fallback("neuron"):
            yield "neuron"
    else:
        pytest.skip("needs a Neuron device")


def on_cpu(result):
    return result[0].cpu(), [tensor.cpu() for tensor in result[1]]


def run(mixer, u, device, cuts, call=None):
    """A prefill, a continuation and steps."""
    start, middle, end = u.to(device).split(cuts, 1)
    call = mixer.to(device) if call is None else call
    first, cache = call(start)
    second, cache = call(middle, cache)
    third, cache = decoded(mixer, end, cache)
    return on_cpu((torch.cat([first, second, third], 1), cache))


@pytest.mark.parametrize("case", GOLDEN_CASES)
def test_golden(neuron, case):
    config, weights, data = golden(case)
    mixer = NeuronMamba3Mixer(**config, a_activation="heavy_tail")
    mixer.load_state_dict(weights)
    wanted = data["y"], [data[f"cache/{name}"] for name in ("angle", "ssm", "k", "v")]
    assert_result(on_cpu(mixer.to(neuron)(data["u"].to(neuron))), wanted)


@pytest.mark.parametrize("rank", [1, 4])
@pytest.mark.parametrize("use_nki_ssd", [True, False])
def test_real_width(neuron, rank, use_nki_ssd):
    config = {"d_model": 1024, "mimo_rank": rank, "use_nki_ssd": use_nki_ssd}
    mixer = make(config, "cpu", kind=NeuronMamba3Mixer).requires_grad_(False)
    u = tokens(mixer, 1, 73)
    wanted = truth(mixer, u)
    assert_result(run(mixer, u, neuron, [1, 70, 2]), wanted)


@both_kinds
def test_strong_decay_packed_sequences_and_gradients(neuron, config):
    mixer = make(config | {"A_floor": 300}, "cpu", kind=NeuronMamba3Mixer)
    u = tokens(mixer, 2, 20).requires_grad_()
    exact, state = truth(mixer, u)
    wanted = torch.autograd.grad(exact.square().sum(), u)[0]
    offsets = torch.tensor([0, 20, 40], dtype=torch.int32).to(neuron)
    y, cache = on_cpu(mixer.to(neuron)(u.view(1, 40, -1).to(neuron), cu_seqlens=offsets))
    assert_result((y.view_as(u), cache), (exact, state))
    assert_near(torch.autograd.grad(y.square().sum(), u)[0], wanted, 3e-5)


@pytest.mark.slow
@both_kinds
def test_compiles_as_one_static_graph(neuron, config, monkeypatch):
    torch.compiler.reset()
    if neuron == "cpu":
        # torch-neuronx likewise makes a kernel one node of the graph.
        module = importlib.import_module(nki_standin.KERNEL_MODULE)
        kernel, arguments = module.scan_kernel, ", ".join(f"Tensor a{i}" for i in range(8))
        node = torch.library.custom_op(
            "tests::scan", kernel, mutates_args=(), schema=f"({arguments}) -> (Tensor, Tensor)"
        )
        node.register_fake(lambda *tensors: (tensors[3].clone(), tensors[7].clone()))
        monkeypatch.setattr(module, "scan_kernel", node)
    mixer = make(config, "cpu", kind=NeuronMamba3Mixer)
    u = tokens(mixer, 1, 22)
    wanted = truth(mixer, u)
    options = {"backend": "aot_eager" if neuron == "cpu" else "neuron", "fullgraph": True}
    compiled = torch.compile(mixer.to(neuron), dynamic=False, **options)
    monkeypatch.setattr(mixer, "step", torch.compile(mixer.step, dynamic=False, **options))
    assert_result(run(mixer, u, neuron, [17, 3, 2], compiled), wanted)


@pytest.mark.parametrize("rank", [1, 4])
def test_unrolls_to_fewer_than_50000_instructions(rank):
    mixer = NeuronMamba3Mixer(64, d_state=8, headdim=4, mimo_rank=rank).requires_grad_(False)
    with nki_standin.as_neuron() as counts:
        mixer(tokens(mixer, 1, 1024))
    assert (mixer.sizes.heads, counts["nc_matmul"]) == (32, 4 * 32 * 16 * rank)
    assert counts.total() < 50_000


@pytest.mark.parametrize(
    "config",
    [{"mimo_rank": 4, "chunk_size": 64}, {"d_state": 130}, {"d_model": 257, "headdim": 514}],
)
def test_sizes_beyond_the_tiles(config):
    mixer = NeuronMamba3Mixer(**SISO | config)
    u = tokens(mixer, 1, 3)
    with nki_standin.as_neuron() as counts:
        with pytest.raises(ValueError, match=r"must be at most \d+ .* pass use_nki_ssd=False"):
            mixer(u)
        mixer.use_nki_ssd = False
        assert_result(mixer(u), truth(mixer, u))
    assert not counts


def test_other_devices_take_their_own_paths(device):
    for config in (SISO, MIMO):
        ours, plain = (make(config, device, kind=kind) for kind in (NeuronMamba3Mixer, Mamba3Mixer))
        u = tokens(plain, 1, 9)
        assert torch.equal(run(ours, u, device, [4, 3, 2])[0], run(plain, u, device, [4, 3, 2])[0])


def test_slots_are_refused():
    mixer, slots = NeuronMamba3Mixer(**SISO), torch.tensor([0])
    for call in (mixer, mixer.step):
        with nki_standin.as_neuron(), pytest.raises(NotImplementedError, match="slots must be"):
            call(tokens(mixer, 1, 1), mixer.empty_cache(1), slots=slots)


def test_warmup_says_that_it_does_not_cover_neuron():
    with nki_standin.as_neuron(), pytest.raises(NotImplementedError, match="each shape anew"):
        NeuronMamba3Mixer(**SISO).warmup()


@without_sdk
def test_a_missing_sdk_is_explained(monkeypatch):
    mixer = NeuronMamba3Mixer(**SISO)
    monkeypatch.setattr("fastkern.mamba3.neuron.mixer.DEVICE_TYPES", ("cpu",))
    for call in (
        lambda: mixer.to("neuron"),
        lambda: NeuronMamba3Mixer(**SISO, device="neuron:0"),
        lambda: mixer(tokens(mixer, 1, 1)),
    ):
        with pytest.raises(ImportError, match=r"Neuron needs AWS's SDK.*pip install"):
            call()


@pytest.mark.slow
def test_importing_needs_neither_the_sdk_nor_triton():
    code = """
import sys
sys.modules.update(dict.fromkeys(["nki", "torch_neuronx", "triton"]))
import torch, fastkern
print(fastkern.mamba3.NeuronMamba3Mixer(32)(torch.ones(1, 2, 32))[0].shape)
"""
    assert "[1, 2, 32]" in subprocess.check_output([sys.executable, "-c", code], text=True)
