"""The kernels as machine code. None of this needs a GPU."""

import itertools
import re

import pytest
import torch

from benchmarks.cases import activation as cases
from fastkern.activation.planning import tiles
from fastkern.runtime import compiler
from fastkern.runtime.plan import Operand, as_operands
from tests.activation.support import DEFINITIONS, every_dtype, inputs_of
from tests.machine_code import H100, checked_ptx, every_gpu

pytest.importorskip("triton")


def variants(name, dtype, rows, width, gpu=H100, expanded=False):
    """The chosen one comes first."""
    op = name.removesuffix("_backward")
    x = torch.empty(rows, width if op == "gelu_quick" else 2 * width, dtype=dtype, device="meta")
    grad = x.new_empty(()).expand(rows, width) if expanded else x.new_empty(rows, width)
    inputs = inputs_of(op, x) if op == name else (grad, *inputs_of(op, x))
    out = Operand.fresh_output(*DEFINITIONS[name].check(*inputs)[:2])
    plan = DEFINITIONS[name].plan(gpu, out, *as_operands(inputs))
    return {compiler.Variant.of(launch): launch for launch in plan.launches + plan.alternatives}


def accesses(*arguments, **keywords):
    """The size in bits of each global load and store of the chosen kernel."""
    ptx = checked_ptx(next(iter(variants(*arguments, **keywords).values())), H100)
    assert not re.search(r"\.shared|shfl", ptx), "threads exchange values"
    found = re.findall(r"(ld|st)\.global\S*?(?:\.v(\d))?\.b(\d+) ", ptx)
    return {(kind, int(count or 1) * int(bits)) for kind, count, bits in found}


@pytest.mark.slow
@pytest.mark.parametrize("op", cases.CORE_OPS)
@every_dtype
@every_gpu
def test_every_tile_compiles(op, dtype, gpu):
    found = variants(op, dtype, 4, 4096, gpu)
    assert len(found) == (6 if op == "gelu_quick" else 7)
    for launch in found.values():
        checked_ptx(launch, gpu)


@pytest.mark.slow
@pytest.mark.parametrize(
    "op", ["silu_and_mul_backward", "swigluoai_and_mul", "swigluoai_and_mul_backward"]
)
def test_every_tile_compiles_for_the_other_accesses(op):
    for launch in variants(op, torch.bfloat16, 4, 4096).values():
        checked_ptx(launch, H100)


@pytest.mark.slow
@pytest.mark.parametrize("op", [name for name in DEFINITIONS if name not in cases.CORE_OPS])
@every_dtype
@every_gpu
def test_the_other_formulas_compile(op, dtype, gpu):
    checked_ptx(next(iter(variants(op, dtype, 10**4, 4096, gpu).values())), gpu)


@pytest.mark.parametrize("op", ["silu_and_mul", "silu_and_mul_backward"])
@pytest.mark.parametrize(("width", "bits"), [(4096, 128), (3420, 64), (3421, 16)])
def test_accesses_are_as_wide_as_the_width_allows(op, width, bits):
    assert accesses(op, torch.bfloat16, 10**4, width) == {("ld", bits), ("st", bits)}


def test_interleaved_pairs_move_as_whole_vectors():
    size = torch.bfloat16, 10**4, 4096
    assert accesses("swigluoai_and_mul", *size) == {("ld", 128), ("st", 64)}
    assert accesses("swigluoai_and_mul_backward", *size) == {("ld", 128), ("ld", 64), ("st", 128)}


def test_an_expanded_gradient_leaves_the_other_accesses_wide():
    found = accesses("silu_and_mul_backward", torch.bfloat16, 10**4, 4096, expanded=True)
    assert found == {("ld", 16), ("ld", 128), ("st", 128)}


@pytest.mark.parametrize(
    ("moved", "written", "last"),
    [
        (6, 2, (tiles.OUTPUT_CACHED, tiles.STREAMING)),
        (5, 1, (tiles.OUTPUT_CACHED, tiles.STREAMING)),
        (12, 4, (tiles.OUTPUT_CACHED, tiles.STREAMING_FP32)),
        (4, 2, (tiles.STREAMING,)),
    ],
    ids=["gated", "fp8", "fp32", "ungated"],
)
def test_tiles_follow_one_another_as_the_work_grows(moved, written, last):
    sizes = [int(1.05**step) for step in range(500)]
    works = [tiles.Work(n, moved * n, written * n, written) for n in sizes]
    chosen = [tiles.choose_tile(H100, work) for work in works]
    assert tuple(tile for tile, _ in itertools.groupby(chosen)) == (*tiles.TILES[:5], *last)
    assert set(chosen) == set(tiles.reachable_tiles(works[0]))


def test_the_backward_pass_has_tiles_of_its_own():
    sizes = [int(1.05**step) for step in range(500)]
    works = [tiles.Work(n, 10 * n, 4 * n, 2, is_backward=True) for n in sizes]
    chosen = [tile for tile, _ in itertools.groupby(tiles.choose_tile(H100, w) for w in works)]
    assert chosen == [*tiles.TILES[:4], tiles.OUTPUT_CACHED, tiles.STREAMING]
    assert set(chosen) == set(tiles.reachable_tiles(works[0]))


@pytest.mark.parametrize("op", DEFINITIONS)
@pytest.mark.parametrize("width", [1, 128, 3420, 3421, 14336])
def test_all_token_counts_share_their_kernels(op, width):
    first = variants(op, torch.float16, 1, width).keys()
    for rows in (2, 7, 16, 1000, 10**5, 10**6):
        assert variants(op, torch.float16, rows, width).keys() == first
