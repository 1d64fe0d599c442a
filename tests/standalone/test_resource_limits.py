"""CPU and memory limits from the affinity mask and from a mock cgroup file system."""

import os

import pytest

from ds3l_fast.data.limits import get_memory_limit
from ds3l_fast.standalone import resource_limits


@pytest.fixture
def write_cgroups(tmp_path, monkeypatch):
    """Mock a machine with 64 CPUs, of which the affinity mask has 8."""

    def write_files(membership, files):
        for name, content in (files | {"membership": membership}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(content)

    monkeypatch.setattr(resource_limits, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(resource_limits, "CGROUP_MEMBERSHIP_FILE", tmp_path / "membership")
    monkeypatch.setattr(resource_limits, "read_cgroup_cpu_limit", resource_limits.read_cgroup_cpu_limit.__wrapped__)
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    return write_files


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/\n", {"cpu.max": "250000 100000\n", "memory.max": "1000000\n"}),
        (
            "0::/job/step\n",
            {
                "job/cpu.max": "3 1",
                "job/step/cpu.max": "max 1",
                "job/memory.max": "1000000",
                "job/step/memory.max": "max",
            },
        ),
        (
            "4:memory:/job\n2:cpu,cpuacct:/docker/id\n",
            {
                "cpu/cpu.cfs_quota_us": "300",
                "cpu/cpu.cfs_period_us": "100",
                "memory/job/memory.limit_in_bytes": "1000000",
            },
        ),
    ],
    ids=["docker", "slurm", "version-1"],
)
def test_cgroup_limits_are_followed(membership, files, write_cgroups):
    write_cgroups(membership, files)
    assert resource_limits.limit_thread_count(64) == 3 and get_memory_limit() == 1_000_000


def test_affinity_limits_threads_without_quota(write_cgroups):
    write_cgroups("1:cpu:/\n", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"})
    assert [resource_limits.limit_thread_count(count) for count in (2, 64)] == [2, 8]
