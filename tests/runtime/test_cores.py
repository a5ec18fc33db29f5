import math

import pytest

from rankmesh.bootstrap import cores


@pytest.mark.parametrize(
    ("files", "quota"),
    [
        ({}, math.inf),
        ({"cpu.max": "max 100000"}, math.inf),
        ({"a/cpu.max": "150000 100000", "a/b/cpu.max": "400000 100000"}, 1.5),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, math.inf),
        ({"cpu/cpu.cfs_quota_us": "200000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 2),
    ],
)
def test_quota_is_the_tightest_enclosing_one(tmp_path, files, quota):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": "0::/a/b\n"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cores.cpu_quota(tmp_path) == quota


@pytest.mark.parametrize(
    ("mount", "own", "quotas", "quota"),
    [
        ("cpu", "/slurm/job", {"": -1, "slurm": -1, "slurm/job": 150000}, 1.5),
        ("cpu,cpuacct", "/slurm/job", {"slurm": 200000, "slurm/job": 400000}, 2),
        ("cpu", "/docker/id", {"": 300000}, 3),  # A container has mounted its own group.
        ("cpu", "/docker/id/service", {"": 300000, "service": 100000}, 1),
        ("cpu", "/mine", {"mine": -1, "other": 100000}, math.inf),
    ],
)
def test_version_1_quota_of_the_own_group(tmp_path, mount, own, quotas, quota):
    for group, microseconds in quotas.items():
        (directory := tmp_path / "sys/fs/cgroup" / mount / group).mkdir(parents=True, exist_ok=True)
        (directory / "cpu.cfs_quota_us").write_text(f"{microseconds}\n")
        (directory / "cpu.cfs_period_us").write_text("100000\n")
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(f"5:cpuset:/other\n4:cpu,cpuacct:{own}\n0::/\n")
    assert cores.cpu_quota(tmp_path) == quota
