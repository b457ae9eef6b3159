"""What this process may use of the machine."""

from __future__ import annotations

import contextlib
import math
import os
from pathlib import Path

PORTABLE = os.environ.get("TORCHREC_IO_PORTABLE", "") not in ("", "0")
"""Whether to do without memory maps, the signal handler, lent memory and special instructions."""


def usable_cores() -> int:
    """This process's share of the machine: its affinity and its container's quota, split among the local ranks."""
    machine = os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        machine = min(machine, math.ceil(int(quota) / int(period)))
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else machine
    return max(1, min(allowed, machine) // local_ranks())


def usable_memory() -> int:
    """This rank's share, in bytes, of the machine's memory or of its container's limit."""
    machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with contextlib.suppress(OSError, ValueError):
        machine = min(machine, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return machine // local_ranks()


def local_ranks() -> int:
    """How many ranks share this machine."""
    for name in ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_NTASKS_PER_NODE"):
        if os.environ.get(name, "").isdigit():
            return max(1, int(os.environ[name]))
    # Lightning and `spawn` do not say how many ranks share the machine; eight is the usual most.
    return min(int(world), 8) if (world := os.environ.get("WORLD_SIZE", "")).isdigit() and int(world) else 1
