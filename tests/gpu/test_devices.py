"""Which GPU a fresh process ends up on."""

import pytest

import rankmesh as rm

pytestmark = pytest.mark.gpu


def test_joining_selects_the_device_of_the_placement(gpus):
    def main(comm):
        import torch

        return comm.all_reduce(torch.ones(1, device="cuda")).device.index

    assert rm.launch(main, gpus + 1, engine="nccl") == [*range(gpus), 0]


def test_a_device_that_the_program_has_chosen_stays(gpus, tmp_path):
    def main(comm):
        import torch

        torch.cuda.set_device(gpus - 1 - comm.rank)
        world = rm.connect(tmp_path, comm.rank, comm.size, engine="nccl")
        return world.broadcast(None if comm.rank else torch.ones(1, device="cuda")).device.index

    assert rm.launch(main, gpus) == [*reversed(range(gpus))]
