"""Every registered op plans and compiles for GPUs on which it has never run."""

import pytest
import torch

from fastkern.runtime import registry
from tests.machine_code import GPUS, machine_code, require_compilers

FAMILIES = sorted({entry.name.split(".")[0] for entry in registry.entries()})


def planned(family, gpu):
    require_compilers()
    with machine_code.only_planning(gpu) as launches, torch.no_grad():
        for entry in registry.entries():
            for sizes in ({}, *entry.other_sizes) if entry.name.startswith(f"{family}.") else ():
                before, make = len(launches), registry.TensorFactory(entry.dtypes[0], "cpu")
                entry.function(*entry.arguments(make, **sizes))
                assert len(launches) > before, entry.name
    return launches


@pytest.mark.parametrize("arch", GPUS)
@pytest.mark.parametrize("family", FAMILIES)
def test_planning(family, arch):
    for launch in planned(family, GPUS[arch]):
        assert min(launch.grid) > 0
        assert launch.cluster == 1 or GPUS[arch].has_clusters


@pytest.mark.slow
@pytest.mark.parametrize("arch", [86, 89, 100, 120])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_kernel_compiles_and_fits(family, arch):
    """The families' own tests compile more variants, for sm_80 and sm_90."""
    variants = {}
    for launch in planned(family, GPUS[arch]):
        variants.setdefault(launch.name, {})[launch.variant] = launch
    for launches in variants.values():
        every = list(launches.values())
        for found in machine_code.resources(every[:: max(len(every) // 3, 1)]):
            assert found.shared_bytes <= GPUS[arch].shared_bytes, found
