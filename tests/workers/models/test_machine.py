import os

import pytest

from tandem.workers.models import machine

MIB = 2**20
VERSION_2 = {
    "membership": "0::/pods/one\n",
    "pods/cpu.max": "250000 100000",
    "pods/memory.max": str(100 * MIB),
    "pods/memory.current": str(70 * MIB),
    "pods/memory.stat": f"anon {50 * MIB}\nactive_file {5 * MIB}\ninactive_file {15 * MIB}\n",
    "pods/one/cpu.max": "max 100000",
    "pods/one/memory.max": "max",
    "pods/one/memory.current": str(MIB),
}
VERSION_1 = {  # as a container sees it: its own group is mounted at the top
    "membership": "4:memory:/docker/one\n2:cpu,cpuacct:/docker/one\n",
    "cpu,cpuacct/cpu.cfs_quota_us": "250000",
    "cpu,cpuacct/cpu.cfs_period_us": "100000",
    "memory/memory.limit_in_bytes": str(100 * MIB),
    "memory/memory.usage_in_bytes": str(70 * MIB),
    "memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {20 * MIB}\n",
}


@pytest.fixture
def mount(tmp_path, monkeypatch):
    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    monkeypatch.setattr(machine, "CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)), raising=False)
    return write


@pytest.mark.parametrize("files", [VERSION_1, VERSION_2])
def test_a_containers_limits_count_and_its_cached_files_do_not(mount, files):
    mount(files)
    assert machine.usable_cores() == 3
    assert machine.free_ram() == 50 * MIB


@pytest.mark.parametrize(
    "files", [{}, {"membership": "1:cpu:/", "cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}]
)
def test_without_limits_the_machine_decides(mount, files):
    mount(files)
    assert machine.usable_cores() == 64
    assert machine.free_ram() > 100 * MIB
