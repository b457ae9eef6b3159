"""A rank's share of the cores and the memory, under launchers and control groups."""

import os

import pytest

from torchrec_io._support import machine


@pytest.fixture
def node(tmp_path, monkeypatch):
    """Describes a machine of 96 cores."""

    def describe(bound=96, files=None, **variables):
        for name in [name for name in os.environ if name.startswith(("SLURM_", "OMPI_")) or "WORLD_SIZE" in name]:
            monkeypatch.delenv(name)
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        for name, text in (files or {}).items():
            path = tmp_path / ("proc/self/cgroup" if name == "own" else f"sys/fs/cgroup/{name}")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{text}\n")
        monkeypatch.setattr(os, "cpu_count", lambda: 96)
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(bound)), raising=False)
        monkeypatch.setattr(machine, "_ROOT", tmp_path)
        machine._limit.cache_clear()

    yield describe
    machine._limit.cache_clear()


@pytest.mark.parametrize(
    ("bound", "variables", "cores"),
    [
        (96, {}, 96),
        (12, {"SLURM_NTASKS_PER_NODE": 8}, 12),
        (96, {"SLURM_NTASKS_PER_NODE": 8}, 12),
        (12, {"SLURM_NTASKS_PER_NODE": 8, "LOCAL_WORLD_SIZE": 8}, 12),
        (12, {"SLURM_STEP_TASKS_PER_NODE": "8(x2)", "WORLD_SIZE": 16}, 12),
        (16, {"SLURM_NTASKS_PER_NODE": 4, "SLURM_CPUS_ON_NODE": 16}, 4),
        (48, {"SLURM_NTASKS_PER_NODE": 1, "LOCAL_WORLD_SIZE": 8}, 6),
        (48, {"SLURM_STEP_TASKS_PER_NODE": 1, "WORLD_SIZE": 8}, 6),
        (48, {"OMPI_COMM_WORLD_LOCAL_SIZE": 8}, 12),
        (16, {"LOCAL_WORLD_SIZE": 8}, 2),
        (2, {"WORLD_SIZE": 64}, 1),
    ],
)
def test_cores_are_divided_once(node, bound, variables, cores):
    node(bound, **variables)
    assert machine.usable_cores() == cores


def version_1(cpu, memory, quota=550_000, size=1 << 28):
    return {
        f"{cpu}/cpu.cfs_quota_us": quota,
        f"{cpu}/cpu.cfs_period_us": 100_000,
        f"{memory}/memory.limit_in_bytes": size,
    }


@pytest.mark.parametrize(
    "files",
    [
        {"cpu.max": "550000 100000", "memory.max": 1 << 28},
        {"own": "0::/a/b", "a/cpu.max": "550000 100000", "a/b/cpu.max": "max 100000", "a/b/memory.max": 1 << 28},
        {"own": "3:cpu,cpuacct:/docker/a\n2:memory:/docker/a", **version_1("cpu,cpuacct", "memory")},
        {"own": "3:cpuacct,cpu:/docker/a/b\n2:memory:/docker/a/b", **version_1("cpu/b", "memory/b")},
        {
            "own": "3:cpu:/job/task\n2:memory:/job/task\n0::/",
            **version_1("cpu/job", "memory/job"),
            **version_1("cpu/job/task", "memory/job/task", -1, 9223372036854771712),
            **version_1("cpu/task", "memory/task", 1000, 1000),
        },
    ],
)
def test_the_tightest_limit_around_the_process_counts(node, files):
    node(files=files, LOCAL_WORLD_SIZE=2)
    assert (machine.usable_cores(), machine.usable_memory()) == (3, 1 << 27)
