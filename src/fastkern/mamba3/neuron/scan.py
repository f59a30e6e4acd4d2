"""Lays out `chunked_scan`'s arguments for the NKI kernel."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fastkern.mamba3.layer import Sizes
from fastkern.mamba3.scan import chunk_factors, chunked_scan, in_chunks

_PARTITIONS, _PSUM_BANK = 128, 512


def check_tiles(sizes: Sizes, chunk_size: int) -> None:
    for name, value, limit in (
        ("chunk_size * mimo_rank", chunk_size * sizes.rank, _PARTITIONS),
        ("d_state", sizes.d_state, _PARTITIONS),
        ("headdim", sizes.headdim, _PSUM_BANK),
    ):
        if value > limit:
            raise ValueError(
                f"{name} must be at most {limit} to fit Neuron's tiles, got {value}; "
                "lower it, or pass use_nki_ssd=False"
            )


class _Scan(torch.autograd.Function):
    """An NKI kernel has no gradient, so the backward pass goes through the scan in torch."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, coefficients: Tensor, state: Tensor, chunk: int
    ) -> tuple[Tensor, Tensor]:
        from fastkern.mamba3.neuron.kernel import scan_kernel

        ctx.save_for_backward(q, k, v, coefficients, state)
        batch, heads, length, rank, d_state = q.shape
        ctx.chunk = chunk = min(chunk, length)
        q, k, v = (in_chunks(each, chunk).flatten(3, 4) for each in (q, k, v))
        mask, from_start, to_end = chunk_factors(coefficients, chunk, rank)
        decay = from_start[..., -1:, :].expand(-1, -1, -1, d_state, 1)
        arguments = q.mT, k.mT, k * to_end, v, mask.mT, from_start, decay, state.mT
        out, state = scan_kernel(*[each.flatten(0, 1).contiguous() for each in arguments])
        out = out.view(batch, heads, -1, rank, v.shape[-1])[:, :, :length]
        return out.contiguous(), state.view(batch, heads, d_state, -1).mT.contiguous()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        def scan(*tensors: Tensor) -> tuple[Tensor, Tensor]:
            q, k, v, coefficients, state = tensors
            return chunked_scan(q, k, v, coefficients, state, ctx.chunk)

        return *torch.func.vjp(scan, *ctx.saved_tensors)[1](gradients), None


def nki_scan(
    q: Tensor, k: Tensor, v: Tensor, coefficients: Tensor, state: Tensor, chunk: int
) -> tuple[Tensor, Tensor]:
    result: tuple[Tensor, Tensor] = _Scan.apply(q, k, v, coefficients, state, chunk)
    return result
