import numpy as np
import pytest

import rankmesh as rm


def members(comm):
    return comm.all_gather(rm.world().rank).tolist()


@pytest.mark.ranks(8)
def test_mesh_axes_follow_the_layout(comm):
    mesh = comm.mesh(pp=-1, dp=2, cp=1, tp=2)
    ranks = np.arange(8).reshape(2, 2, 2)
    pp, dp, tp = np.unravel_index(comm.rank, ranks.shape)
    assert mesh.coords == {"pp": pp, "dp": dp, "cp": 0, "tp": tp}
    for axis in ("tp", "pp")[:: (-1) ** comm.rank]:  # First use need not be in the same order.
        assert mesh[axis].size == 2
    assert members(mesh["tp"]) == ranks[pp, dp].tolist()
    assert members(mesh["pp"]) == ranks[:, dp, tp].tolist()
    assert members(mesh["cp"]) == [comm.rank]
    assert members(mesh["tp", "pp"]) == ranks[:, dp].ravel().tolist()
    assert mesh["pp", "tp"] is mesh["tp", "pp"]
    assert (mesh["tp"].name, mesh.comm, mesh.layout.size) == ("world/tp", comm, 8)


@pytest.mark.ranks(3)
def test_bad_meshes(comm):
    with pytest.raises(ValueError, match=r"4.*3"):
        comm.mesh(dp=2, tp=2)
    with pytest.raises(ValueError, match="3"):
        comm.mesh(dp=-1, tp=2)
    with pytest.raises(ValueError, match="has 2 ranks, and must have 3"):
        comm.mesh(rm.Layout(dp=2))
    with pytest.raises(ValueError, match=r"'tp'.*dp"):
        comm.mesh(dp=3)["tp"]


@pytest.mark.ranks(4)
def test_with_axis_adds_a_custom_split(comm):
    mesh = comm.mesh(dp=2, tp=2)
    diagonal = comm.split(comm.rank in (0, 3))
    extended = mesh.with_axis("ep", diagonal)
    assert extended["ep"] is diagonal
    assert extended.coords == mesh.coords | {"ep": comm.rank // 2}
    assert "ep" not in mesh.coords
    assert extended["tp"] is mesh["tp"]
    assert extended.refactor(("dp", "tp"), all=4)["ep"] is diagonal
    with pytest.raises(ValueError, match="combines with none"):
        extended["ep", "tp"]
    with pytest.raises(ValueError, match="already has an axis 'tp'"):
        mesh.with_axis("tp", diagonal)
    with pytest.raises(ValueError, match="does not fit the mesh"):
        mesh["tp"].mesh(tp=2).with_axis("ep", diagonal)
    for wrong in (None, comm.intercomm(comm.rank < 2)):
        with pytest.raises(TypeError, match="ordinary"):
            mesh.with_axis("ep", wrong)


def reduce_over_five_axes(comm):
    dense = comm.mesh(dp=2, pp=2, cp=2, tp=4)
    experts = dense.refactor(("dp", "cp", "tp"), edp=2, ep=4, etp=2)
    axes = [dense["dp"], dense["pp"], dense["cp"], dense["tp"], experts["ep"]]
    # One bit per rank, so a sum names exactly who took part. Ranks start in different orders.
    x = np.arange(1, 20_001) << comm.rank
    order = np.random.default_rng(comm.rank).permutation(5)
    requests = {axis: axes[axis].all_reduce(x, async_op=True) for axis in order}
    sums = [requests[axis].wait() for axis in range(5)]
    assert all((total == total[0] * np.arange(1, 20_001)).all() for total in sums)
    return [[rank for rank in range(32) if total[0] >> rank & 1] for total in sums]


@pytest.mark.exhaustive
def test_five_axes_at_once_on_32_ranks():
    ranks = np.arange(32).reshape(2, 2, 2, 4)
    as_experts = ranks.transpose(1, 0, 2, 3).reshape(2, 2, 4, 2)
    lines = [(ranks, axis) for axis in range(4)] + [(as_experts, 2)]
    groups = [np.moveaxis(each, axis, -1).reshape(-1, each.shape[axis]) for each, axis in lines]
    expected = [
        [next(sorted(group) for group in along.tolist() if rank in group) for along in groups]
        for rank in range(32)
    ]
    assert rm.launch(reduce_over_five_axes, 32) == expected
