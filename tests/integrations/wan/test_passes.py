"""What a patched VAE asks of memory, of cuDNN and of the compiler."""

import math
import weakref
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.harness import memory
from benchmarks.models.vae import Vae
from fastkern.integrations.diffusers import convolutions, patch_wan_vae
from fastkern.runtime import compiler, nvrtc
from tests.integrations.wan.support import every_model, inputs, patched, results, stock
from tests.machine_code import H100, machine_code

aten, META = torch.ops.aten, torch.device("meta")
OPS = ["wan21_decode", "wan22_decode", "wan21_encode", "wan22_encode"]


def distinct_bytes(tensor):
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    return math.prod(size for size, stride in axes if stride) * tensor.itemsize


def is_dense_channels_last(tensor):
    return tensor.movedim(1, -1).is_contiguous()


class Census(TorchDispatchMode):
    """Counts ops, the products' arithmetic, all others' bytes, and the most memory held."""

    def __init__(self):
        super().__init__()
        self.ops, self.convolutions = Counter(), []
        self.flops = self.moved = self.held = self.peak = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if op.is_view or op is aten._unsafe_view.default:
            return result
        given, made = ([t for t in tree_leaves(v) if torch.is_tensor(t)] for v in (args, result))
        self.ops[op.overloadpacket.__name__.removesuffix("_functional")] += 1
        if op is aten.convolution.default:
            x, weight, bias = args[:3]
            is_clean = is_dense_channels_last(x) and is_dense_channels_last(weight) and bias is None
            self.convolutions.append((weight.shape[2:], is_clean))
            self.flops += 2 * result.numel() * weight[0].numel()
        elif op is aten.addmm.default:
            self.flops += 2 * result.numel() * args[1].shape[1]
        else:
            self.moved += sum(map(distinct_bytes, given + made))
        for storage in {t.untyped_storage() for t in made} - {t.untyped_storage() for t in given}:
            self.held += storage.nbytes()
            weakref.finalize(storage, self.free, storage.nbytes())
        self.peak = max(self.peak, self.held)
        return result

    def free(self, size):
        self.held -= size


@pytest.fixture
def like_a_gpu(monkeypatch):
    """On `meta`, channels-last convolutions stay so, and attention makes no scores."""

    def keeping_the_layout(convolve):
        def call(x, weight, *args, **kwargs):
            y = convolve(x, weight, *args, **kwargs)
            if not is_dense_channels_last(x) or is_dense_channels_last(y):
                return y
            return y.view(len(y), *y.shape[2:], y.shape[1]).movedim(-1, 1)

        return call

    for name in ("conv2d", "conv3d"):
        monkeypatch.setattr(F, name, keeping_the_layout(getattr(F, name)))
    monkeypatch.setattr(F, "scaled_dot_product_attention", torch.addcmul)


@every_model
def test_convolutions_get_dense_channels_last_tensors_and_no_bias(device, model):
    vae = patched(stock(model, device))
    given = inputs(vae, batch=2, latent_frames=2)
    with Census() as census:
        results(vae, *given)
    # The two convolutions of the latents run as they are.
    assert [kernel for kernel, is_clean in census.convolutions if not is_clean] == [(1, 1, 1)] * 2
    assert len(census.convolutions) > 80


@pytest.mark.parametrize("model", ["2.1", "2.2"])
@pytest.mark.parametrize("half", ["encoder", "decoder"])
def test_one_pass_before_each_convolution(monkeypatch, model, half):
    monkeypatch.setattr(F, "scaled_dot_product_attention", torch.addcmul)
    coder, cache = getattr(patched(stock(model)), half), [None] * 64
    for weight in (each for each in coder.parameters() if each.ndim > 1):
        weight.data = weight.movedim(1, -1).contiguous().movedim(-1, 1)
    x = torch.randn(
        2, coder.conv_in.in_channels, *((4, 16, 16) if half == "encoder" else (1, 2, 2))
    )
    coder(x[:, :, :1], cache, [0], *[True] * (half == "decoder"))
    coder(x, cache, [0])
    with Census() as census:
        coder(x, cache, [0])
    ops = census.ops
    # One more is the attention's norm. The last block of 2.2's encoder has two residuals.
    has_shortcuts = (model, half) == ("2.2", "encoder")
    assert ops.pop("conv_input_ndhwc") == ops.pop("convolution") + 1 + has_shortcuts
    del ops["addmm"], ops["addcmul"]
    # The result gets its bias and its layout, and each upsampler sums its taps.
    expected = Counter(add=1, clone=1, avg_pool3d_channels_ndhwc=3 * has_shortcuts)
    assert ops == expected + Counter(
        dict.fromkeys(("avg_pool2d", "clone"), 3 * (half == "decoder"))
    )


def counted(key, prepare=patch_wan_vae):
    case = Vae(key)
    x, vae = case.inputs(META)
    with Census() as census:
        case.call(prepare(vae), x)
    return census


@pytest.mark.slow
@pytest.mark.parametrize("op", OPS)
def test_work_traffic_and_memory_at_full_size(like_a_gpu, op):
    theirs, ours = counted(f"{op} 17x480x832", lambda vae: vae), counted(f"{op} 17x480x832")
    assert ours.flops < 0.96 * theirs.flops
    assert ours.moved < theirs.moved / 4
    assert ours.peak < min(theirs.peak, 3.5e9)


@pytest.mark.slow
def test_traffic_grows_linearly_and_memory_only_by_the_output(like_a_gpu):
    first, second, third = (counted(f"wan21_decode {n}x480x832 cut") for n in (13, 17, 21))
    assert third.moved - second.moved == second.moved - first.moved
    assert third.peak - second.peak <= 1.1 * 4 * 3 * 480 * 832 * 2


@pytest.mark.slow
@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("is_hopper", [False, True])
def test_one_frame_compiles_all_that_any_size_needs(monkeypatch, like_a_gpu, is_hopper, op):
    def launches(size, batch=1):
        case = Vae(f"{op} {size}")
        x, vae = case.inputs(META)
        with machine_code.only_planning(H100) as planned:
            case.call(patch_wan_vae(vae), torch.cat([x] * batch))
        return {launch.variant for launch in planned}

    pytest.importorskip("triton")
    monkeypatch.setattr(convolutions, "_is_hopper", lambda device: is_hopper)
    first = launches("1x64x64")
    assert launches("9x720x1296", batch=3) == first
    assert len(first) <= (16 if is_hopper else 12)


@pytest.mark.gpu
@pytest.mark.unsanitized
@pytest.mark.parametrize("op", OPS)
def test_real_models_on_a_gpu(monkeypatch, op):
    case, device = Vae(f"{op} 17x480x832"), torch.device("cuda")
    x, vae = case.inputs(device)
    patch_wan_vae(vae)
    case.call(vae, x[:, :, :1, :32, :32])
    monkeypatch.setattr(compiler, "compile_variant", lambda *_: pytest.fail("a kernel compiled"))
    monkeypatch.setattr(nvrtc, "cubin", lambda *_: pytest.fail("a kernel compiled"))
    assert case.call(vae, x).isfinite().all()
    assert memory.peak_bytes(lambda: case.call(vae, x)) < 3.8e9
