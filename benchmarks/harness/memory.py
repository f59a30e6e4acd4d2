"""GPU memory that a call asks for."""

import torch

from benchmarks.harness.timers import Call, no_garbage_collection


def peak_bytes(call: Call) -> int:
    """The peak that one call holds beyond what was allocated before, its output included."""
    torch.cuda.synchronize()
    # Freeing older tensors meanwhile would hide as much of the call's own.
    with no_garbage_collection():
        torch.cuda.reset_peak_memory_stats()
        call_start = torch.cuda.memory_stats()["requested_bytes.all.current"]
        call()
    return torch.cuda.memory_stats()["requested_bytes.all.peak"] - call_start
