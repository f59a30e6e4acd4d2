"""The product on the byte grid against float64, and its plans."""

import pytest
import torch

from benchmarks.cases import codec_truth
from benchmarks.harness import memory
from fastkern.codec import grid, ops
from fastkern.codec.ops import GRID_LINEAR
from fastkern.codec.planning import limits, rotations, tiling
from fastkern.codec.planning import warpgroup_tiling as groups
from fastkern.codec.planning.limits import MAX_GRID_TOKENS, MAX_WARPGROUP_TOKENS
from fastkern.codec.planning.tiling import Cut, Shape, Tile
from fastkern.runtime.plan import Gpu
from tests.backends import interpreter
from tests.codec.support import assert_product, call, packed, packed_on_grid
from tests.codec.test_kernels import slow, strided
from tests.machine_code import GPUS, H100, check_plan

SMALL = Tile(token_tiles=1, row_tiles=2, column_warps=4, depth=2)
SMALL_GROUP = groups.Tile(8, 1, 1, cluster=1, splits=1, index_depth=2, slot_chunks=4, token_depth=3)
LAYERS = [(14336, 4096), (4096, 14336), (4096, 4096), (1024, 4096), (4100, 2880), (128256, 576)]


@pytest.fixture
def force(monkeypatch, backend):
    """Makes every product take one cut, which the planner would keep for larger layers."""

    def force(cut):
        by_groups = isinstance(cut, groups.Tile)
        if by_groups and backend.device == "cuda" and torch.cuda.get_device_capability() != (9, 0):
            pytest.skip("needs Hopper")
        monkeypatch.setattr(Gpu, "has_warpgroups", by_groups)
        monkeypatch.setattr(groups if by_groups else tiling, "choose", lambda *_: cut)
        monkeypatch.setattr(groups, "tiles_for", lambda *_: ())
        monkeypatch.setattr(tiling, "tiles_for", lambda *_: ())
        # On a GPU, a stored program would be replayed.
        monkeypatch.setattr(GRID_LINEAR, "launcher", None)
        monkeypatch.setattr(GRID_LINEAR, "eager", GRID_LINEAR._route)

    return force


@pytest.fixture(params=["warps", "warpgroups"])
def each_kernel(request, force):
    force(Cut(SMALL, 64, 72) if request.param == "warps" else SMALL_GROUP)


def check(backend, x, weight, bias=None, out=None):
    found = backend.call("grid_linear", x, *weight, bias, out=out)
    assert_product(found, x, codec_truth.weight(*weight), bias)


def normal(backend, *shape, dtype=torch.float16):
    return torch.randn(*shape, device=backend.device).to(dtype)


@pytest.mark.parametrize(
    ("stages", "dtype", "tokens", "rows", "columns"),
    [
        (3, torch.bfloat16, 13, 33, 576),
        slow(2, torch.float16, 2, 37, 13),
        slow(4, torch.float16, 70, 17, 2100),
    ],
)
def test_as_planned(backend, stages, dtype, tokens, rows, columns):
    x, bias = normal(backend, tokens, columns, dtype=dtype), normal(backend, rows, dtype=dtype)
    check(backend, x, packed_on_grid(rows, columns, stages, backend.device), bias)


@pytest.mark.parametrize(
    ("stages", "cut", "tokens", "rows", "columns"),
    [
        (4, Cut(SMALL, 48, 8), 11, 70, 1664),
        slow(4, Cut(Tile(1, 4, 4, 3), 112, 20), 3, 130, 2432),
        slow(2, Cut(Tile(2, 2, 8, 4), 32, 40), 9, 35, 4500),
        slow(3, Cut(Tile(4, 1, 1, 2), 128, 1), 35, 131, 1000),
        slow(4, Cut(Tile(8, 4, 2, 2), 224, 4), 67, 250, 640),
        (4, groups.Tile(8, 2, 1, 1, 1, 2, 4, 3), 11, 130, 1100),
        (3, groups.Tile(24, 1, 2, 2, 1, 1, 2, 2), 20, 70, 2880),
        slow(2, groups.Tile(16, 1, 1, 2, 2, 1, 8, 2), 9, 33, 1600),
        slow(4, groups.Tile(8, 2, 2, 1, 1, 1, 8, 2), 2, 99, 512),
        slow(4, groups.Tile(64, 1, 1, 4, 1, 1, 2, 2), 50, 20, 2500),
        slow(4, groups.Tile(256, 2, 1, 1, 1, 1, 1, 4), 260, 18, 96),
    ],
)
def test_each_kind_of_cut(backend, force, stages, cut, tokens, rows, columns):
    force(cut)
    x, bias = normal(backend, tokens, columns), normal(backend, rows)
    check(backend, x, packed_on_grid(rows, columns, stages, backend.device), bias)
    if rows < 100:
        check(backend, x, packed(rows, columns, stages, backend.device), bias)


@pytest.mark.parametrize("stages", [slow(2), slow(3), 4])
def test_the_ends_of_the_grid_do_not_carry(backend, each_kernel, stages):
    weight = packed_on_grid(16, 256, stages, backend.device)
    ends = grid.round_to_grid(99 * weight.codebooks.sign())
    check(backend, normal(backend, 2, 256), weight._replace(codebooks=ends), normal(backend, 16))


@pytest.mark.parametrize("change", ["between steps", "past a limit", "the last scale"])
def test_the_kernel_sees_one_value_off_the_grid(backend, each_kernel, change):
    weight = packed_on_grid(64, 384, 4, backend.device)
    weight.indices[:, ::2] = 255
    weight.codebooks[:, 255, 7] = torch.tensor(grid.LIMITS) * grid.STEP
    if change == "the last scale":
        weight.scales[-1] = -2
    else:
        weight.codebooks[3, 255, 7] += grid.STEP if change == "past a limit" else -grid.STEP / 2
    check(backend, normal(backend, 2, 384), weight, normal(backend, 64))


@pytest.mark.slow
def test_the_kernel_reads_more_scales_than_it_has_threads(backend, each_kernel):
    weight = packed_on_grid(64, 8320, 4, backend.device)
    weight.scales[-1] = -2
    check(backend, normal(backend, 2, 8320), weight, normal(backend, 64))


@pytest.mark.parametrize("last_scale", [1, slow(-2)])
def test_a_block_takes_several_tiles(backend, force, monkeypatch, last_scale):
    force(SMALL_GROUP)
    monkeypatch.setattr(groups.Tile, "blocks", lambda *_: [2])
    weight = packed_on_grid(140, 640, 2, backend.device)
    weight.scales[-1] = last_scale
    check(backend, normal(backend, 19, 640), weight, normal(backend, 140))


def test_nan_and_infinity_stay_in_their_tokens(backend, each_kernel):
    x, weight = normal(backend, 4, 640), packed_on_grid(40, 640, 4, backend.device)
    x[1, 7], x[3, 639] = torch.nan, torch.inf
    found = backend.call("grid_linear", x, *weight, x.new_zeros(40))
    assert found.isnan().sum(1).tolist()[:3] == [0, 40, 0]
    assert not found[3].isfinite().any()


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "size"), [(torch.float16, 6e4), (torch.bfloat16, 1e30)])
@pytest.mark.parametrize("is_busy", [False, True])
def test_outliers_keep_the_range_of_their_dtype(
    backend, monkeypatch, each_kernel, dtype, size, is_busy
):
    monkeypatch.setattr(rotations, "is_busy", lambda *_: is_busy)
    weight = packed_on_grid(40, 576, 3, backend.device)
    weight = weight._replace(row_scales=weight.row_scales / -1000)
    # These signs make the rotation pile a whole block onto one element.
    x = weight.signs * torch.tensor([size, 1e4 / size, 1, 0, 1], device=backend.device)[:, None]
    x[4, 100] = size
    check(backend, x.to(dtype), weight)


@pytest.mark.slow
@pytest.mark.parametrize(
    "cut",
    [
        *(Cut(SMALL, 64, steps) for steps in (4, 8)),
        *(SMALL_GROUP._replace(splits=splits) for splits in (1, 2)),
    ],
)
@pytest.mark.parametrize("is_busy", [False, True])
def test_any_strides(backend, force, monkeypatch, cut, is_busy):
    force(cut)
    monkeypatch.setattr(rotations, "is_busy", lambda *_: is_busy)
    x = strided(normal(backend, 3, 2, 640)).transpose(0, 1)
    bias, out = (strided(normal(backend, *size, 40)) for size in ((), (3, 2)))
    check(backend, x, packed_on_grid(40, 640, 4, backend.device), bias, out.transpose(0, 1))


@pytest.mark.parametrize("columns", [2304, slow(4064), slow(5001), slow(17408)])
def test_the_rotation_of_many_tokens(backend, each_kernel, monkeypatch, columns):
    monkeypatch.setattr(rotations, "is_busy", lambda *_: True)
    x = normal(backend, 2, columns)
    x[0, -1] = 6e4
    weight = packed_on_grid(3, columns, 4, backend.device)
    check(backend, x, weight._replace(row_scales=weight.row_scales / 100), normal(backend, 3))


@pytest.mark.slow
def test_one_token_on_a_gpu_with_little_shared_memory():
    weight, x = packed_on_grid(20, 160, 4, "cpu"), torch.randn(1, 160).half()
    found = interpreter().run(GRID_LINEAR, None, x, *weight, None, gpu=GPUS[89])
    assert_product(found, x, codec_truth.weight(*weight))


@pytest.mark.parametrize("has_bias", [False, True])
def test_many_tokens_take_the_weight_in_slabs(backend, monkeypatch, has_bias):
    monkeypatch.setattr(ops, "SLAB_BYTES", 2 * 72 * 16)
    x, bias = (
        normal(backend, 2, MAX_WARPGROUP_TOKENS, 72),
        normal(backend, 41) if has_bias else None,
    )
    check(backend, x.transpose(0, 1), packed(41, 72, 2, backend.device), bias)


@pytest.mark.parametrize(("rows", "columns"), [*LAYERS, (3, 2**24), (2**24, 8)])
def test_a_slab_fits_its_limit(rows, columns):
    assert 0 < ops._slab_rows(rows, 2 * columns) * 2 * columns <= ops.SLAB_BYTES


def test_rows_outside_the_weight_are_refused():
    weight = packed(8, 32, 2, "cpu")
    for first, count in [(-1, 2), (7, 2), (0, 0)]:
        with pytest.raises(ValueError, match=f"weight's 8 rows, got {first} and {count}"):
            call("dequantize_rows", *weight, weight.scales, first, count)


@pytest.mark.parametrize("gpu", GPUS.values(), ids=lambda gpu: f"sm_{gpu.arch}")
def test_every_cut_fits_the_gpu_and_64_mb(gpu):
    for rows, columns in [*LAYERS, (1, 1), (8192, 65536), (2**24, 32), (4, 2**19)]:
        shape, most = Shape(rows, -(-columns // 128), 4), limits.max_grid_tokens(columns, False)
        for tokens in (2, min(65, most), most):
            cut = tiling.choose(gpu, shape, tokens)
            assert cut.tile.shared_bytes(4) <= gpu.shared_bytes
            assert cut.splits(shape) <= tiling.MAX_SPLITS
            rotated = (tokens + -tokens % 8) * (256 * shape.steps + 4)
            assert rotated + cut.partial_bytes(shape, tokens) <= 64e6


@pytest.mark.parametrize("stages", [2, 3, 4])
def test_every_cut_into_warpgroups_fits_the_gpu_and_64_mb(stages):
    for rows, columns in [*LAYERS, (1, 1), (8192, 65536), (2**24, 32), (4, 2**19)]:
        shape = groups.Shape((rows,), -(-columns // 512), stages)
        most = limits.max_grid_tokens(columns, True)
        for tokens in {min(count, most) for count in (2, 65, 257, 1025, most)}:
            tile = groups.choose(H100, shape, tokens)
            assert tile.shared_bytes(stages) <= H100.shared_bytes
            assert tile.scratch_bytes(shape, tokens) <= 64e6


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arch", "stages", "columns"), [(90, 4, 4096), (90, 3, 2880), (80, 2, 577), (89, 4, 4096)]
)
def test_compiles_without_spills(arch, stages, columns):
    x = torch.empty(2, columns, dtype=torch.bfloat16)
    check_plan(GRID_LINEAR, GPUS[arch], x, *packed(14336, columns, stages, "cpu"), None)


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "columns"), LAYERS[:5])
@pytest.mark.parametrize(
    "stages", [pytest.param(n, marks=pytest.mark.unsanitized) for n in (2, 3)] + [4]
)
def test_real_sizes_and_repeatability(rows, columns, stages):
    weight = packed_on_grid(rows, columns, stages, "cuda")
    exact = codec_truth.weight(*weight)
    for tokens in (
        1,
        2,
        9,
        32,
        50,
        100,
        190,
        MAX_GRID_TOKENS,
        700,
        MAX_WARPGROUP_TOKENS,
        MAX_WARPGROUP_TOKENS + 1,
    ):
        x = torch.randn(tokens, columns, device="cuda").half()
        first, *others = (call("grid_linear", x, *weight, None) for _ in range(3))
        assert_product(first, x, exact)
        assert all(torch.equal(first, other) for other in others)


@pytest.mark.gpu
@pytest.mark.unsanitized
@pytest.mark.parametrize("tokens", [8, 64, MAX_WARPGROUP_TOKENS, 3000])
def test_memory_and_a_graph_whose_weight_leaves_the_grid(tokens):
    weight, x = packed_on_grid(14336, 4096, 4, "cuda"), torch.randn(tokens, 4096).half().cuda()
    output_bytes = call("grid_linear", x, *weight, None).nbytes
    assert memory.peak_bytes(lambda: call("grid_linear", x, *weight, None)) <= output_bytes + 64e6
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = call("grid_linear", x, *weight, None)
    for values in (weight, packed(14336, 4096, 4, "cuda", seed=1)):
        for tensor, value in zip(weight, values, strict=True):
            tensor.copy_(value)
        graph.replay()
        assert_product(found, x, codec_truth.weight(*weight))
