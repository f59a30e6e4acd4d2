"""The kernels as machine code. None of this needs a GPU."""

import itertools
import re

import pytest
import torch

from fastkern.activation import planning
from fastkern.runtime import compiler
from fastkern.runtime.plan import Operand
from tests.activation.support import DEFINITIONS, FP8, QUANT, every_dtype, every_op
from tests.machine_code import H100, checked_ptx, every_gpu

pytest.importorskip("triton")


def variants(op, dtype, rows, width, gpu=H100):
    x_shape = (rows, width if op == "gelu_quick" else 2 * width)
    x = Operand.fresh_output(x_shape, dtype)._replace(slot=1)
    out = Operand.fresh_output((rows, width), FP8 if op == QUANT else dtype)
    scale = [Operand(2, (1,), (1,), torch.float32)] if op == QUANT else []
    plan = DEFINITIONS[op].plan(gpu, out, x, *scale)
    return {compiler.Variant.of(launch): launch for launch in plan.launches + plan.alternatives}


@every_op
@every_dtype
@every_gpu
def test_every_tile_compiles(op, dtype, gpu):
    found = variants(op, dtype, 4, 4096, gpu)
    assert len(found) == len(planning.TILES)
    for launch in found.values():
        checked_ptx(launch, gpu)


@pytest.mark.parametrize(("width", "load"), [(4096, ".v4.b32"), (3420, ".v2.b32"), (3421, ".b16")])
def test_loads_are_as_wide_as_the_width_allows(width, load):
    streaming = next(iter(variants("silu_and_mul", torch.bfloat16, 10**4, width)))
    ptx = compiler.compile_variant(streaming, 90).ptx
    loads = re.findall(r"ld\.global\S*", ptx)
    assert loads
    assert all(each.endswith(load) for each in loads)


def test_tiles_follow_one_another_as_the_work_grows():
    sizes = [int(1.1**step) for step in range(250)]
    chosen = [planning.choose_tile(H100, elements, 6 * elements) for elements in sizes]
    assert tuple(tile for tile, _ in itertools.groupby(chosen)) == planning.TILES


@every_op
@pytest.mark.parametrize("width", [1, 128, 3420, 3421, 14336])
def test_all_token_counts_share_their_kernels(op, width):
    first = variants(op, torch.float16, 1, width).keys()
    for rows in (2, 7, 16, 1000, 10**5, 10**6):
        assert variants(op, torch.float16, rows, width).keys() == first
