"""The chunked scan in NKI 0.3 and later. It has never been compiled for or run on Neuron hardware.

NKI takes only plain functions, `range` and `if`. Arguments go by keyword, as positions have moved.
"""

import nki
import nki.isa as nisa
import nki.language as nl


def _on_chip(shape: tuple[int, int]) -> nl.ndarray:
    return nl.ndarray(shape, dtype=nl.float32, buffer=nl.sbuf)


def _fetch(source: nl.ndarray) -> nl.ndarray:
    tile = _on_chip(source.shape)
    nisa.dma_copy(dst=tile, src=source)
    return tile


def _product(stationary: nl.ndarray, moving: nl.ndarray) -> nl.ndarray:
    """`stationary.T @ moving`, in a PSUM tile of its own."""
    tile = nl.ndarray((stationary.shape[1], moving.shape[1]), dtype=nl.float32, buffer=nl.psum)
    nisa.nc_matmul(dst=tile, stationary=stationary, moving=moving, accumulate=False)
    return tile


def _scale_and_add(dst: nl.ndarray, data: nl.ndarray, scale: nl.ndarray, other: nl.ndarray) -> None:
    nisa.scalar_tensor_tensor(
        dst=dst, data=data, op0=nl.multiply, operand0=scale, op1=nl.add, operand1=other
    )


@nki.jit
def scan_kernel(
    q_t: nl.ndarray,
    k_t: nl.ndarray,
    k: nl.ndarray,
    v: nl.ndarray,
    mask_t: nl.ndarray,
    from_start: nl.ndarray,
    decay: nl.ndarray,
    state_t: nl.ndarray,
) -> tuple[nl.ndarray, nl.ndarray]:
    """All are fp32 and start with the head, then the chunk. With T rows in a chunk, they end in:

    `q_t`, `k_t` (N, T); `k` (T, N), decayed to the chunk's end; `v` (T, P); `mask_t` (T, T), by key
    and then query; `from_start` (T, 1); `decay` (N, 1). `state_t` is (heads, N, P).
    """
    out = nl.ndarray(v.shape, dtype=nl.float32, buffer=nl.shared_hbm)
    new_state_t = nl.ndarray(state_t.shape, dtype=nl.float32, buffer=nl.shared_hbm)
    cores = nl.num_programs()
    core = 0
    if cores > 1:
        core = nl.program_id(0)

    for head in range(core, v.shape[0], cores):
        state = _fetch(state_t[head, :, :])
        for chunk in range(v.shape[1]):
            queries = _fetch(q_t[head, chunk, :, :])
            values = _fetch(v[head, chunk, :, :])
            scores = _fetch(mask_t[head, chunk, :, :])
            unmasked = _product(_fetch(k_t[head, chunk, :, :]), queries)
            nisa.tensor_tensor(dst=scores, data1=unmasked, data2=scores, op=nl.multiply)

            # Only one input of an instruction may lie in PSUM.
            result = _on_chip(values.shape)
            nisa.tensor_copy(dst=result, src=_product(scores, values))
            carried = _product(queries, state)
            _scale_and_add(result, carried, _fetch(from_start[head, chunk, :, :]), result)
            nisa.dma_copy(dst=out[head, chunk, :, :], src=result)

            increment = _product(_fetch(k[head, chunk, :, :]), values)
            _scale_and_add(state, state, _fetch(decay[head, chunk, :, :]), increment)
        nisa.dma_copy(dst=new_state_t[head, :, :], src=state)
    return out, new_state_t
