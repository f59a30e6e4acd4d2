"""The stand-in rejects a kernel that breaks each of its rules."""

import pytest
import torch

from benchmarks.simulators import nki_standin
from benchmarks.simulators.nki_standin import Violation, jit
from benchmarks.simulators.nki_standin import isa as nisa
from benchmarks.simulators.nki_standin import language as nl


def sbuf(*shape, dtype=nl.float32):
    return nl.ndarray(shape or (4, 4), dtype=dtype, buffer=nl.sbuf)


def psum(*shape, dtype=nl.float32):
    return nl.ndarray(shape or (4, 4), dtype=dtype, buffer=nl.psum)


def matmul(dst=None, stationary=None, moving=None, **options):
    tiles = {"dst": dst or psum(), "stationary": stationary or sbuf(), "moving": moving or sbuf()}
    nisa.nc_matmul(**tiles, **options)


def accumulate_onto_a_copy(x):
    tile, sums = sbuf(), psum()
    nisa.dma_copy(dst=tile, src=x)
    nisa.tensor_copy(dst=sums, src=tile)
    matmul(sums)


def scale_by(operand):
    tiles = {"dst": sbuf(), "data": sbuf(), "operand1": sbuf()}
    nisa.scalar_tensor_tensor(**tiles, op0=nl.multiply, operand0=operand, op1=nl.add)


@pytest.mark.parametrize(
    ("rule", "kernel"),
    [
        ("more than 128 partitions", lambda x: sbuf(129, 1)),
        ("two axes", lambda x: sbuf(4)),
        ("two axes", lambda x: sbuf()[0]),
        ("misaligned first partition", lambda x: sbuf(128, 1)[32:96]),
        ("out of bounds", lambda x: x[:, 2:5]),
        ("512 free elements", lambda x: psum(1, 513)),
        ("SBUF is full", lambda x: [sbuf(1, 2**14) for _ in range(4)]),
        ("PSUM is full", lambda x: [psum() for _ in range(9)]),
        ("unknown memory space", lambda x: nl.ndarray((1, 1), dtype=nl.float32, buffer="l2")),
        ("unknown dtype", lambda x: sbuf(dtype=float)),
        ("PSUM holds float32", lambda x: psum(dtype=nl.float16)),
        ("DMA does not reach PSUM", lambda x: nisa.dma_copy(dst=sbuf(), src=psum())),
        ("unequal sizes", lambda x: nisa.dma_copy(dst=sbuf(4, 3), src=x)),
        ("read-only", lambda x: nisa.dma_copy(dst=x, src=sbuf())),
        ("only DMA reaches HBM", lambda x: nisa.tensor_copy(dst=sbuf(), src=x)),
        ("unequal sizes", lambda x: nisa.tensor_copy(dst=sbuf(), src=sbuf(4, 1))),
        ("two inputs", lambda x: nisa.tensor_tensor(dst=sbuf(), data1=psum(), data2=psum(), op=0)),
        ("float32 column", lambda x: scale_by(sbuf(1, 4))),
        ("float32 column", lambda x: scale_by(sbuf(4, 1, dtype=nl.float16))),
        ("from SBUF to PSUM", lambda x: matmul(dst=sbuf())),
        ("from SBUF to PSUM", lambda x: matmul(moving=psum())),
        ("float32 with another", lambda x: matmul(moving=sbuf(dtype=nl.float16))),
        ("too wide", lambda x: matmul(stationary=sbuf(4, 129))),
        ("too wide", lambda x: matmul(moving=sbuf(4, 513))),
        ("unequal sizes", lambda x: matmul(moving=sbuf(5, 4))),
        ("no matmul wrote", lambda x: matmul(accumulate=True)),
        ("no matmul wrote", accumulate_onto_a_copy),
        ("shared HBM", lambda x: (sbuf(),)),
    ],
)
def test_rule(rule, kernel):
    with pytest.raises(Violation, match=rule):
        jit(kernel)(torch.ones(4, 4))


def test_new_tiles_are_nan_and_a_second_matmul_adds_by_default():
    def kernel(x):
        tile, sums = sbuf(), psum()
        out = nl.ndarray((2, 4, 4), dtype=nl.float32, buffer=nl.shared_hbm)
        nisa.dma_copy(dst=out[0], src=tile)
        nisa.dma_copy(dst=tile, src=x)
        for _ in range(2):
            matmul(sums, tile, tile)
        nisa.tensor_copy(dst=tile, src=sums)
        nisa.dma_copy(dst=out[1], src=tile)
        return (out,)

    with nki_standin.as_neuron() as counts:
        ((blank, total),) = jit(kernel)(torch.ones(4, 4))
    assert blank.isnan().all()
    assert (total == 8).all()
    assert counts == {"dma_copy": 3, "nc_matmul": 2, "tensor_copy": 1}
