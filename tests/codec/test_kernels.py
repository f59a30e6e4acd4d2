"""Each op against float64: the reference, the kernel's source on the CPU, the kernel on a GPU."""

import pytest
import torch

from benchmarks.cases import codec_truth
from fastkern.codec.ops import PACKED_LINEAR
from fastkern.codec.planning import hadamard, products
from tests.backends import interpreter
from tests.codec.support import DEFINITIONS, HALVES, assert_close, assert_product, call, packed
from tests.machine_code import A100

FLOATS = [*HALVES, torch.float32]


def slow(*values):
    """Each distinct kernel costs the emulator a build."""
    return pytest.param(*values, marks=pytest.mark.slow)


def strided(tensor):
    """The same values, misaligned and with a gap after each."""
    buffer = tensor.new_zeros(*tensor.shape[:-1], 2 * tensor.shape[-1] + 1)
    return buffer[..., 1::2].copy_(tensor)


@pytest.mark.parametrize("stages", [slow(2), 3, slow(4)])
def test_decode(backend, stages):
    stored = packed(71, 2048, stages, backend.device)[:3]
    found = backend.call("decode", *stored)
    assert_close(found, codec_truth.decode(*stored), torch.float16, noise=1e-6)
    assert torch.equal(found, DEFINITIONS["decode"].reference(*stored))


def test_decode_takes_any_strides(backend):
    stored = packed(3, 2048, 3, backend.device)[:3]
    wanted = DEFINITIONS["decode"].reference(*stored)
    found = backend.call("decode", *map(strided, stored), out=strided(torch.zeros_like(wanted)))
    assert torch.equal(found, wanted)


def check_fwht(backend, x, out=None):
    found = backend.call("fwht", x, x.shape[-1] ** -0.5, out=out)
    assert_close(found, codec_truth.hadamard(x), x.dtype)


@pytest.mark.parametrize("power", [n if n in (6, 12) else slow(n) for n in range(16)])
@pytest.mark.parametrize("config", [0, 1], ids=["few rows", "many rows"])
def test_fwht(backend, monkeypatch, power, config):
    configs = hadamard.configs
    monkeypatch.setattr(hadamard, "configs", lambda *sizes: [configs(*sizes)[config]])
    dtypes = FLOATS if backend.device == "cuda" else [FLOATS[(power + config) % 3]]
    for dtype in dtypes:
        # A row count of its own keeps the other config's program from being replayed.
        x = torch.randn(3 + 2 * config, 2**power, device=backend.device)
        check_fwht(backend, x.to(dtype))


@pytest.mark.parametrize("width", [slow(4), 512, slow(4096)])
def test_fwht_takes_any_strides(backend, width):
    x = torch.randn(3, 2, width, device=backend.device).half()
    check_fwht(backend, x.transpose(0, 1))
    check_fwht(backend, strided(x), out=strided(torch.zeros_like(x)))


def test_fwht_is_in_sylvester_order_and_takes_a_scale(backend):
    found = backend.call("fwht", torch.eye(64, device=backend.device), -3.0)
    assert found.tolist() == [
        [-3 * (-1) ** (a & b).bit_count() for b in range(64)] for a in range(64)
    ]


def test_fwht_keeps_nan_to_its_row_and_sums_in_fp32(backend):
    x = torch.full((3, 64), 60000.0, dtype=torch.float16, device=backend.device)
    x[1, 5] = torch.nan
    found = backend.call("fwht", x, 1 / 64)
    assert found[1].isnan().all()
    assert found[0].tolist() == found[2].tolist() == [60000] + [0] * 63


@pytest.mark.parametrize(
    ("stages", "dtype", "shapes"),
    [
        (2, torch.float16, [(3, 8), (35, 576), (2, 5120), (3, 2040)]),
        slow(3, torch.bfloat16, [(1, 1), (5, 2049), (3, 4095)]),
        slow(4, torch.float32, [(2, 11008)]),
    ],
)
def test_dequantize(backend, stages, dtype, shapes):
    for shape in shapes:
        weight = packed(*shape, stages, backend.device)
        found = backend.call("dequantize", *weight, weight.scales.new_empty(0, dtype=dtype))
        assert_close(found, codec_truth.weight(*weight), dtype, noise=4e-6)


def check_product(backend, x, weight, bias=None, out=None):
    found = backend.call("packed_linear", x, *weight, bias, out=out)
    assert_product(found, x, codec_truth.weight(*weight), bias)


@pytest.mark.parametrize(
    ("stages", "dtype", "rows", "columns"),
    [
        (2, torch.float16, 1100, 128),
        slow(2, torch.float16, 37, 13),
        (3, torch.bfloat16, 70, 576),
        slow(3, torch.float16, 35, 3200),
        slow(4, torch.float16, 33, 8192),
        slow(4, torch.bfloat16, 21, 11001),
    ],
)
def test_product_of_one_token(backend, stages, dtype, rows, columns):
    x, bias = (torch.randn(n, device=backend.device).to(dtype) for n in (columns, rows))
    check_product(backend, x, packed(rows, columns, stages, backend.device), bias)


@pytest.mark.slow
def test_product_with_more_rows_than_the_resident_clusters_take(backend):
    rows = 300_001 if backend.device == "cuda" else 8201
    x = torch.randn(1, 128, device=backend.device).half()
    check_product(backend, x, packed(rows, 128, 2, backend.device))


@pytest.mark.parametrize(
    ("stages", "dtype", "tokens", "rows", "columns"),
    [
        slow(2, torch.float16, 2, 37, 13),
        slow(2, torch.float16, 8, 20, 2304),
        (3, torch.bfloat16, 13, 33, 576),
        slow(4, torch.float16, 35, 17, 2100),
    ],
)
def test_product_of_a_few_tokens(backend, stages, dtype, tokens, rows, columns):
    x = torch.randn(tokens, columns, device=backend.device).to(dtype)
    bias = torch.randn(rows, device=backend.device).to(dtype)
    check_product(backend, x, packed(rows, columns, stages, backend.device), bias)


@pytest.mark.slow
def test_product_with_the_tile_of_tall_layers(backend, monkeypatch):
    monkeypatch.setattr(products, "gather_tile", lambda *_: products.GatherTile(2, 2))
    x = torch.randn(19, 1200, device=backend.device).half()
    check_product(backend, x, packed(67, 1200, 4, backend.device))


@pytest.mark.parametrize("shape", [slow((1, 1)), (3, 2)])
def test_product_takes_any_strides(backend, shape):
    x = strided(torch.randn(*shape, 96, device=backend.device).half()).transpose(0, 1)
    bias, out = (strided(x.new_ones(*size, 40)) for size in ((), x.shape[:-1]))
    check_product(backend, x, packed(40, 96, 2, backend.device), bias, out)


@pytest.mark.slow
@pytest.mark.parametrize("tokens", [1, 4])
@pytest.mark.parametrize(("dtype", "size"), [(torch.float16, 6e4), (torch.bfloat16, 1e30)])
def test_product_keeps_the_range_of_its_dtype(backend, tokens, dtype, size):
    weight = packed(40, 576, 2, backend.device)
    weight = weight._replace(row_scales=weight.row_scales / 1000)
    # These signs make the rotation pile a whole block onto one element.
    x = weight.signs * torch.tensor([size, 1e4 / size, 1, 0], device=backend.device)[:tokens, None]
    check_product(backend, x.to(dtype), weight)


def test_product_keeps_nan_to_its_token(backend):
    x = torch.randn(3, 96, device=backend.device).half()
    x[1, 7] = torch.nan
    found = backend.call("packed_linear", x, *packed(40, 96, 2, backend.device), None)
    assert found.isnan().sum(1).tolist() == [0, 40, 0]


@pytest.mark.slow
@pytest.mark.parametrize("gpu", [A100, A100._replace(arch=89, shared_bytes=99 * 1024)])
def test_gpus_without_clusters_or_with_little_shared_memory(gpu):
    weight, x = packed(20, 160, 4, "cpu"), torch.randn(1, 160).half()
    found = interpreter().run(PACKED_LINEAR, None, x, *weight, None, gpu=gpu)
    assert_product(found, x, codec_truth.weight(*weight))


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "columns"), [(2048, 8192), (4100, 2880), (8192, 14336)])
@pytest.mark.parametrize("stages", [2, 3, 4])
def test_real_sizes_and_repeatability(rows, columns, stages):
    weight = packed(rows, columns, stages, "cuda")
    exact = codec_truth.weight(*weight)
    assert_close(call("dequantize", *weight, weight.scales[:0]), exact, torch.float16)
    for tokens in (1, 3, 16, 32, 90):
        x = torch.randn(tokens, columns, device="cuda").half()
        first, *others = (call("packed_linear", x, *weight, None) for _ in range(5))
        assert_product(first, x, exact)
        assert all(torch.equal(first, other) for other in others)


@pytest.mark.gpu
@pytest.mark.unsanitized
def test_more_than_2_to_the_31_elements():
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 30e9:
        pytest.skip("needs 30 GB of GPU memory")
    rows, columns, tail = 2**19 + 64, 8192, 64
    weight = packed(rows, columns, 2, "cuda")
    last = weight._replace(
        indices=weight.indices[:, -tail * columns // 8 :],
        scales=weight.scales[-tail * 4 :],
        row_scales=weight.row_scales[-tail:],
    )
    exact = codec_truth.weight(*last)
    flat = call("decode", *weight[:3])[-tail * columns :].clone()
    assert_close(flat, codec_truth.decode(*last[:3]), torch.float16)
    dense = call("dequantize", *weight, flat[:0])
    assert_close(dense[-tail:], exact, torch.float16)
    found = call("fwht", dense, columns**-0.5)[-tail:]
    assert_close(found, codec_truth.hadamard(dense[-tail:]), torch.float16)
    for x in (dense[:1], dense[:2]):
        found = call("packed_linear", x, *weight, None)[:, -tail:]
        assert_product(found, x, exact)
