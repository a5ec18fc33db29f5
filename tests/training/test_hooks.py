"""DDP with our compressors as its hook, against GradientSync on the same gradients."""

import io

import pytest
from training.backend import backend

from rankmesh.gradients import GradientSync, RandomK, TopK

pytest.importorskip("torch")


def compressed_model(compression, **options):
    import torch

    from rankmesh.torch import CompressionState, compression_hook

    torch.manual_seed(0)
    layers = [torch.nn.Linear(30, 40), torch.nn.Tanh(), torch.nn.Linear(40, 30)]
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers), **options)
    model.register_comm_hook(state := CompressionState(model, compression), compression_hook)
    return model, state


def gradients(model, rank, step):
    import torch

    model.zero_grad()
    batch = torch.randn(4, 30, generator=torch.Generator().manual_seed(10 * step + rank))
    model(batch).square().sum().backward()
    return {
        name.removeprefix("module."): each.grad.clone() for name, each in model.named_parameters()
    }


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("compression", "shrinks"),
    [("float16", 1.9), ("bfloat16", 1.9), ("int8", 3), (TopK(0.01), 20), (RandomK(0.1), 5)],
    ids=str,
)
def test_nothing_is_lost_while_ddp_regroups_its_buckets(comm, tmp_path, compression, shrinks):
    with backend(tmp_path) as (torch, _):
        model, state = compressed_model(compression, bucket_cap_mb=0.004)
        exact, given, due = GradientSync(comm), [], []
        for step in range(4):
            given.append(gradients(model, comm.rank, step))
            with model.no_sync():
                due.append(exact.reduce(gradients(model, comm.rank, step)))
        assert len(state._syncs) > 1 and state.bytes_sent * shrinks < exact.bytes_sent
        for name, carried in state.state_dict()["carried"].items():
            assert torch.equal(comm.broadcast(given[-1][name]), given[-1][name])
            arrived = sum(each[name] for each in given) + comm.all_reduce(carried, "mean")
            torch.testing.assert_close(arrived, sum(each[name] for each in due), atol=1e-4, rtol=0)
        assert state.state_dict()["carried"].keys() == due[0].keys()


@pytest.mark.ranks(2)
def test_the_carried_error_survives_a_restart_onto_gloo(comm, tmp_path):
    with backend(tmp_path) as (torch, dist):
        model, state = compressed_model("float16")
        for step in range(2):
            gradients(model, comm.rank, step)
        torch.save(state.state_dict(), file := io.BytesIO())
        expected = gradients(model, comm.rank, 2)

        restarted, state = compressed_model("float16", process_group=dist.new_group(backend="gloo"))
        for step in (7, 8):  # DDP settles its buckets, whose order decides who rounds what.
            gradients(restarted, comm.rank, step)
        state.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
        torch.testing.assert_close(gradients(restarted, comm.rank, 2), expected, rtol=0, atol=0)
        with pytest.raises(ValueError, match=r"\['other'\], which the model lacks"):
            state.load_state_dict(state.state_dict() | {"carried": {"other": torch.ones(1)}})
