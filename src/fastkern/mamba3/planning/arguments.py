"""A layer and a cache as kernels take them."""

from __future__ import annotations

import math
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from fastkern.mamba3.layer import Layer, Sizes, State
from fastkern.runtime.indexing import next_power_of_2
from fastkern.runtime.plan import Launch, Operand, Pointer
from fastkern.runtime.triton_compat import parameter_names


@dataclass(frozen=True)
class Config(Sizes):
    """A layer as the kernels' one compile-time constant."""

    softplus: bool
    normalizes: bool
    x_offset: int
    """This and the following are offsets in a projected token."""
    B_offset: int
    C_offset: int
    dt_offset: int
    a_offset: int
    trap_offset: int
    angle_offset: int
    head_block: int
    """This and the following are padded to powers of two."""
    pair_block: int
    rank_block: int
    angle_block: int

    @classmethod
    def of(cls, layer: Layer[Any]) -> Config:
        sizes = layer.sizes
        x, B, C, dt, a, trap, angle = accumulate(sizes.pieces[:-1])
        return cls(
            **vars(sizes),
            softplus=layer.softplus,
            normalizes=layer.norm is not None,
            x_offset=x,
            B_offset=B,
            C_offset=C,
            dt_offset=dt,
            a_offset=a,
            trap_offset=trap,
            angle_offset=angle,
            head_block=next_power_of_2(max(sizes.headdim, 16)),
            pair_block=next_power_of_2(max(sizes.d_state // 2, 16)),
            rank_block=next_power_of_2(sizes.rank),
            angle_block=next_power_of_2(sizes.angles),
        )


def launch(kernel: Any, blocks: int, warps: int, available: dict[str, Any]) -> Launch:
    """Gives the kernel those values that it names. Upper case marks the constants."""
    chosen = {name: available[name] for name in parameter_names(kernel)}
    arguments = {name: value for name, value in chosen.items() if not name.isupper()}
    constants = {name: value for name, value in chosen.items() if name.isupper()}
    return Launch(kernel, (blocks, 1, 1), warps, arguments, constants)


def aligned(operand: Operand, max_vector_width: int = 0) -> Pointer:
    """Promises the operand's alignment, or only what divides `max_vector_width` if given."""
    return operand.pointer(0, math.gcd(operand.alignment(), max_vector_width))


def parameter_pointers(layer: Layer[Operand]) -> dict[str, Pointer | None]:
    def optional(operand: Operand | None) -> Pointer | None:
        return None if operand is None else aligned(operand, layer.headdim)

    d_state = layer.sizes.d_state
    return {
        "dt_bias": layer.dt_bias.pointer(),
        "D": layer.D.pointer(),
        "B_bias": aligned(layer.B_bias, d_state),
        "C_bias": aligned(layer.C_bias, d_state),
        "mimo_x": optional(layer.mimo_x),
        "mimo_z": optional(layer.mimo_z),
        "mimo_o": optional(layer.mimo_o),
        "B_norm": aligned(layer.B_norm, d_state),
        "C_norm": aligned(layer.C_norm, d_state),
        "norm": optional(layer.norm),
    }


def state_pointers(state: State[Operand]) -> dict[str, Pointer]:
    """Their alignments hold for any slice of a cache's rows."""
    return {
        "angle": state.angle.pointer(),
        "ssm": aligned(state.ssm, state.ssm.shape[-1]),
        "k": state.k.pointer(),
        "v": state.v.pointer(),
    }
