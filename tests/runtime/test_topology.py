"""Reading a host's shape from sysfs, and dividing it among ranks."""

import os

import pytest

import rankmesh as rm
from rankmesh.bootstrap.topology import Topology


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """2 nodes of 2 caches of 4 cores. CPU c + 16 is the second thread of core c."""
    root = tmp_path_factory.mktemp("server")

    def both_threads(cpu, count):
        first = cpu % 16 // count * count
        return ",".join(
            f"{at}-{at + count - 1}" if count > 1 else str(at) for at in (first, first + 16)
        )

    files = {"node/online": "0-1"} | {
        f"node/node{n}/cpulist": both_threads(8 * n, 8) for n in (0, 1)
    }
    for cpu in range(32):
        files[f"cpu/cpu{cpu}/cache/index3/shared_cpu_list"] = both_threads(cpu, 4)
        files[f"cpu/cpu{cpu}/topology/thread_siblings_list"] = both_threads(cpu, 1)
    for name, text in files.items():
        (path := root / "sys/devices/system" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text + "\n")
    return root


def test_counts_only_what_the_process_may_use(server):
    assert Topology(range(32), server).count() == (2, 4, 16)
    assert Topology({0, 1, 4, 16}, server).count() == (1, 2, 3)


@pytest.mark.parametrize("cpus", [range(32), range(3, 29), range(7)], ids=str)
def test_shares_are_equal_and_apart(server, cpus):
    for ranks in range(1, len(cpus) + 1):
        shares = Topology(cpus, server).divide(ranks)
        assert [len(share) for share in shares] == [len(cpus) // ranks] * ranks
        assert len(set(cpus) & set().union(*shares)) == len(cpus) // ranks * ranks


def test_shares_keep_to_a_node_and_a_cache_where_they_fit(server):
    topology = Topology(range(32), server)

    def places(ranks):
        return [topology.place_of(share) for share in topology.divide(ranks)]

    assert places(1) == [(0, 0)]
    assert places(2) == [(1, 0), (2, 0)]
    assert places(4) == [(1, 1), (1, 5), (2, 9), (2, 13)]
    assert [node for node, _ in places(6)] == [1, 1, 1, 2, 2, 2]
    assert [cache for _, cache in places(12)] == [1] * 3 + [5] * 3 + [9] * 3 + [13] * 3
    assert topology.divide(16) == [{core, core + 16} for core in range(16)]


def test_a_host_with_no_sysfs_is_divided_in_order(tmp_path):
    assert Topology(range(7), tmp_path).divide(3) == [{0, 1}, {2, 3}, {4, 5}]


@pytest.mark.skipif(not os.path.exists("/proc/self/numa_maps"), reason="needs a kernel with NUMA")
def test_a_rank_asks_for_its_staging_on_its_own_node():
    def main(comm):
        comm._engine.job.process.segment.slot(comm.rank).set_place(1, 1)
        part = comm.dup()
        part.barrier()
        with open("/proc/self/numa_maps") as maps:
            return sum("prefer:0" in line and "rankmesh" in line for line in maps)

    assert min(rm.launch(main, 2)) >= 2
