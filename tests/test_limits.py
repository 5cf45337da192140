import os

import psutil
import pytest

from jhash import limits

V1_MEMBERSHIP = "4:memory:/docker/id\n3:cpuset:/\n2:cpu,cpuacct:/docker/id\n0::/"
V1_UNLIMITED = "9223372036854771712"


@pytest.mark.parametrize(
    ("membership", "files", "expected_memory", "expected_cores"),
    [
        ("0::/", {"memory.max": "1000", "cpu.max": "150000 100000"}, 1000, 2),
        ("0::/", {"memory.max": "max", "cpu.max": "max 100000"}, None, 64),
        (
            "0::/job/step",
            {"job/memory.max": "500", "job/step/memory.max": "900", "job/cpu.max": "5000 100000"},
            500,
            1,
        ),
        (
            V1_MEMBERSHIP,
            {
                "memory/memory.limit_in_bytes": "2000",
                "cpu/cpu.cfs_quota_us": "300000",
                "cpu/cpu.cfs_period_us": "100000",
            },
            2000,
            3,
        ),
        (
            V1_MEMBERSHIP,
            {
                "memory/docker/id/memory.limit_in_bytes": V1_UNLIMITED,
                "cpu/docker/id/cpu.cfs_quota_us": "-1",
                "cpu/docker/id/cpu.cfs_period_us": "100000",
            },
            None,
            64,
        ),
    ],
    ids=["v2", "v2-unlimited", "v2-ancestor", "v1-container", "v1-unlimited"],
)
def test_limits_follow_cgroups(
    tmp_path, monkeypatch, membership, files, expected_memory, expected_cores
):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(limits, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(limits, "_CGROUP_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    assert limits.get_memory_limit() == (expected_memory or psutil.virtual_memory().total)
    assert limits.get_core_count() == expected_cores
    monkeypatch.setattr(os, "environ", {"OMP_NUM_THREADS": "7"})
    limits.limit_native_threads()
    assert os.environ.get("PJRT_NPROC", "64") == str(expected_cores)
    assert os.environ["OMP_NUM_THREADS"] == "7"
