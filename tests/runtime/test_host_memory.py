"""The memory that a rank may take, read from copies of /proc and /sys/fs/cgroup."""

import pytest

from fp8_distopt.runtime import host_memory

V2 = {"self/cgroup": "0::/job/task\n", "job/task/memory.max": "max\n", "job/task/memory.current": "100\n"}
V1 = {"self/cgroup": "4:cpu:/other\n3:memory:/job\n", "memory/job/memory.usage_in_bytes": "1000\n"}


@pytest.mark.parametrize(
    ("files", "left"),
    [
        ({}, 8192),
        (V2, 8192),
        (V2 | {"job/memory.max": "5000\n", "job/memory.current": "1000\n"}, 4000),
        (V2 | {"job/memory.max": "5000\n", "job/memory.current": "5100\n"}, 0),
        (V1 | {"memory/job/memory.limit_in_bytes": "3000\n"}, 2000),
    ],
)
def test_the_ranks_of_a_host_share_half_of_its_tightest_limit(tmp_path, monkeypatch, files, left):
    for name, text in {"meminfo": "MemFree: 1 kB\nMemAvailable:    8 kB\n", **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(host_memory, "_PROC", tmp_path)
    monkeypatch.setattr(host_memory, "_CGROUPS", tmp_path)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert host_memory.spare_bytes() == left // 8
