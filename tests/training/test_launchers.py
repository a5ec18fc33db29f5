"""The backend under each launcher, and how a job ends when a rank does."""

import sys

import jobs
import pytest

PRELUDE = f"{jobs.PRELUDE}, torch, torch.distributed as dist, rankmesh.torch"
SUM_TWICE = """
    for _ in range(2):
        dist.init_process_group("rankmesh")
        dist.all_reduce(x := torch.tensor([dist.get_rank() + 1]))
        comm = rankmesh.torch.communicator()
        assert comm.compare(rm.world()) is rm.Relation.CONGRUENT
        os.write(1, f"{os.environ['LOCAL_RANK']} {x.item()} {comm.engine}\\n".encode())
        dist.destroy_process_group()
"""


def test_rankmesh_run_reports_a_failure_once(tmp_path):
    source = """
        rank = int(os.environ["RANK"])
        mesh = rankmesh.torch.device_mesh(rm.Layout.preset("megatron", tp=2))
        print(dist.get_backend(), mesh.mesh_dim_names, mesh["tp"].get_local_rank() == rank)
        dist.barrier(dist.new_group(backend="gloo"))
        dist.all_reduce(torch.ones(2 + rank), group=mesh.get_group("tp"))
    """
    script = jobs.write(tmp_path, source, prelude=PRELUDE)
    command = [*jobs.RANKMESH, "run", "-n", 2, script]
    result = jobs.on_loopback(tmp_path, "torch", *command, env={"GLOO_SOCKET_IFNAME": "lo"})
    assert result.out.count("rankmesh ('pp', 'dp', 'cp', 'tp') True") == 2
    assert result.code == 1 and result.err.count("MismatchError: ranks disagree") == 1, result.err
    assert "all_reduce(float32[3], op=sum)  job.py:6" in result.err


@pytest.mark.exhaustive
def test_torchrun(tmp_path):
    script = jobs.write(tmp_path, SUM_TWICE, prelude=PRELUDE)
    torchrun = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    result = jobs.on_loopback(tmp_path, "torch", sys.executable, *torchrun.split(), script)
    assert sorted(result.out.splitlines()) == ["0 3 shm"] * 2 + ["1 3 shm"] * 2, result.err
    assert result.code == 0


@pytest.mark.exhaustive
def test_launch_brings_the_backend_along(tmp_path):
    source = """
        def main(comm):
            dist.init_process_group("rankmesh")
            return dist.get_rank()

        print(rm.launch(main, 2))
    """
    script = jobs.write(tmp_path, source, prelude=PRELUDE)
    assert jobs.on_loopback(tmp_path, "torch", sys.executable, script).out == "[0, 1]\n"


@pytest.mark.exhaustive
def test_mpiexec(tmp_path):
    result = jobs.mpiexec(tmp_path, 2, jobs.write(tmp_path, SUM_TWICE, prelude=PRELUDE))
    assert sorted(result.out.splitlines()) == ["0 3 shm"] * 2 + ["1 3 shm"] * 2, result.err
    assert result.code == 0


@pytest.mark.exhaustive
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_rank_of_mp_spawn_is_killed_during_training(tmp_path, method):
    source = """
        def main(rank):
            signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Torch would end the survivor at once.
            dist.init_process_group("rankmesh", f"file://{os.getcwd()}/s", rank=rank, world_size=2)
            model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
            if rank:
                os.kill(os.getpid(), signal.SIGKILL)
            try:
                model(torch.ones(2)).sum().backward()
            except rm.PeerError as error:
                print(error.rank, error, flush=True)

        if __name__ == "__main__":
            torch.multiprocessing.start_processes(main, nprocs=2, start_method=sys.argv[1])
    """
    script = jobs.write(tmp_path, source, prelude=PRELUDE)
    result = jobs.execute([sys.executable, script, method], tmp_path)
    assert result.out.startswith("1 all_reduce(float32[6], op=sum) on 'world' at job.py:9"), result
