"""What this process may use of the machine."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import re
from pathlib import Path

PORTABLE = os.environ.get("TORCHREC_IO_PORTABLE", "") not in ("", "0")
"""Whether to do without memory maps, the signal handler, lent memory and special instructions."""


_ROOT = Path("/")


def usable_cores() -> int:
    """This rank's share of the cores: those it is bound to, within its part of the machine and of any quota."""
    machine = math.ceil(min(os.cpu_count() or 1, _limit("cpu", "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")))
    bound = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else machine
    # SLURM and MPI may bind each task to cores of its own. Ranks that a task starts share that task's cores.
    tasks, job = _tasks() or 1, min(machine, _count("SLURM_CPUS_ON_NODE") or machine)
    return max(1, min(bound, job // tasks) // max(local_ranks() // tasks, 1))


def usable_memory() -> int:
    """This rank's share, in bytes, of the machine's memory or of its container's limit."""
    machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return int(min(machine, _limit("memory", "memory.max", "memory.limit_in_bytes"))) // local_ranks()


def local_ranks() -> int:
    """How many ranks share this machine."""
    # Lightning and `spawn` do not say how many ranks share the machine; eight is the usual most.
    return _count("LOCAL_WORLD_SIZE") or _tasks() or min(_count("WORLD_SIZE"), 8) or 1


def _tasks() -> int:
    """How many tasks SLURM or MPI started on this machine, or 0."""
    if told := _count("OMPI_COMM_WORLD_LOCAL_SIZE") or _count("SLURM_NTASKS_PER_NODE"):
        return told
    return tasks if (tasks := _count("SLURM_STEP_TASKS_PER_NODE")) > 1 else 0


def _count(variable: str) -> int:
    """The number that a variable starts with, or 0. SLURM writes `8(x2)` for 8 on each of 2 nodes."""
    found = re.match(r"[0-9]+", os.environ.get(variable, ""))
    return int(found[0]) if found else 0


@functools.cache
def _limit(controller: str, version_2: str, *version_1: str) -> float:
    """The least limit in these files of our control groups and those around them. A second number is a divisor."""
    least = math.inf
    for folder in _groups(controller):
        for names in ((version_2,), version_1):
            with contextlib.suppress(OSError, ValueError, ZeroDivisionError):  # No limit is "max" or -1.
                limit, *period = (int(word) for name in names for word in (folder / name).read_text().split())
                if limit > 0:
                    least = min(least, limit / math.prod(period))
    return least


def _groups(controller: str) -> set[Path]:
    """The folders that may hold such limits. A container often has its own group mounted in place of the top one."""
    top, lines = _ROOT / "sys/fs/cgroup", ["0::/", f"1:{controller}:/"]
    with contextlib.suppress(OSError, ValueError):
        lines += (_ROOT / "proc/self/cgroup").read_text().splitlines()
    folders = set[Path]()
    for _, controllers, path in (line.split(":", 2) for line in lines if line.count(":") > 1):
        if not controllers or controller in controllers.split(","):
            parts = path.strip("/").split("/")
            for mount in {top / controllers, top / (controllers and controller)}:
                own = next((parts[i:] for i in range(len(parts)) if mount.joinpath(*parts[i:]).is_dir()), [])
                folders.update(mount.joinpath(*own[:stop]) for stop in range(len(own) + 1))
    return folders
