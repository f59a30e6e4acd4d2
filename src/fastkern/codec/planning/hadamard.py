"""Plans `fwht`: how many values a thread holds, and how many blocks share a row."""

from __future__ import annotations

import math
from typing import NamedTuple

from fastkern.codec.planning.weights import KERNELS
from fastkern.runtime import indexing
from fastkern.runtime.plan import Gpu, Launch, Operand, Plan


class Config(NamedTuple):
    values_per_thread: int
    warps: int
    blocks_per_row: int
    transposes: bool
    """Whether butterflies between lanes go through shared memory. It takes 32 values per thread."""

    @property
    def tile(self) -> int:
        return 32 * self.warps * self.values_per_thread

    @property
    def shared_bytes(self) -> int:
        return 4 * 33 * self.warps * self.values_per_thread


def _config(width: int, values: int, blocks_per_row: int = 1, transposes: bool = False) -> Config:
    warps = max(width // blocks_per_row // (32 * values), 2 if transposes else 4)
    return Config(values, warps, blocks_per_row, transposes)


def _for_latency(width: int) -> Config:
    return _config(width, 8 if width <= 16384 else 16, min(max(width // 1024, 1), 8))


def _for_throughput(gpu: Gpu, width: int) -> Config:
    if width <= 512:
        return _config(width, 16)
    config = _config(width, 32 if width <= 8192 else 64, transposes=True)
    if config.shared_bytes <= gpu.shared_bytes:
        return config
    return _config(width, 64, blocks_per_row=2, transposes=True)


def configs(gpu: Gpu, width: int, elements: int) -> list[Config]:
    """The config for this many elements, then those for other counts."""
    few, many = _for_latency(width), _for_throughput(gpu, width)
    is_few = elements * few.blocks_per_row <= 8192 * gpu.multiprocessors
    return [few, many] if is_few else [many, few]


def fwht(gpu: Gpu, out: Operand, x: Operand, scale: float) -> Plan:
    width, elements = x.shape[-1], math.prod(x.shape)
    rows = indexing.leading_axes(x.shape, out.strides, x.strides)

    def launch(config: Config) -> Launch:
        vector_width = min(out.max_vector_width(), x.max_vector_width(), config.values_per_thread)
        spans_warps = width // config.blocks_per_row > 32 * config.values_per_thread
        return Launch(
            KERNELS / "fwht.cu",
            grid=(indexing.cdiv(elements, config.tile), 1, 1),
            warps=config.warps,
            arguments={
                "out": out.pointer(0, vector_width),
                "x": x.pointer(0, vector_width),
                "scale": scale,
                "rows": elements // width,
                **indexing.axis_arguments(rows, "out", "x"),
                "out_stride": out.strides[-1],
                "x_stride": x.strides[-1],
            },
            constants={
                "Real": x.dtype,
                "WIDTH": width,
                "PARTS": config.blocks_per_row,
                "VECTOR_WIDTH": vector_width,
                "VECTORS": config.values_per_thread // vector_width,
                "TRANSPOSES": config.transposes,
                "CONTIGUOUS": out.is_contiguous() and x.is_contiguous(),
            },
            shared_bytes=config.shared_bytes if config.transposes or spans_warps else 0,
        )

    chosen, *others = map(launch, configs(gpu, width, elements))
    return Plan([chosen], others)
