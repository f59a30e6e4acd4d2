"""Registers this machine with asv, unless asv knows it.

asv's defaults hold the host name, kernel version and RAM size, and each change of them starts a
new series. These values stay the same on any host with the same hardware.
"""

import platform
import re

from history import asv_compat


def register() -> str:
    """Returns the name under which asv files this machine's results."""
    if name := asv_compat.known_machine():
        return name
    from benchmarks.harness import machine  # Late, because it imports torch.

    hardware = re.sub(r"\W+", "-", machine.series_facts()["device"]).strip("-").lower()
    facts = {"os": platform.system(), "arch": platform.machine(), "cpu": machine.cpu_model()}
    return asv_compat.add_machine(hardware, facts)
