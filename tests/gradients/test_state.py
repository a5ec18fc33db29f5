import io
import pickle

import numpy as np
import pytest

import rankmesh as rm
from rankmesh.gradients import GradientSync, RandomK, TopK


def gradients_of(rank, step):
    rng = np.random.default_rng([rank, step])
    return {
        "w": rng.normal(size=(30, 20)).astype("f4"),
        3: rng.normal(size=50).astype("f2"),
        "head": [rng.normal(size=9), rng.normal(size=()).astype("f4")],
    }


@pytest.mark.ranks(3)
def test_a_restart_equals_an_uninterrupted_run(comm):
    for compression in (None, "float16", "bfloat16", "int8", TopK(0.1), RandomK(0.1)):
        steady, restarted = (GradientSync(comm, compression=compression) for _ in range(2))
        for step in range(5):
            saved = pickle.dumps(restarted.state_dict())
            if step % 2:
                restarted = GradientSync(comm, compression=compression)
            else:
                restarted.reduce(gradients_of(comm.rank, 99))
            restarted.load_state_dict(pickle.loads(saved))
            grads = gradients_of(comm.rank, step)
            np.testing.assert_equal(restarted.reduce(grads), steady.reduce(grads))


@pytest.mark.ranks(2)
def test_the_carried_error_goes_by_name_into_other_buckets(comm):
    grads = gradients_of(comm.rank, 0)
    old = GradientSync(comm, compression=TopK(0.1))
    old.reduce(grads)
    state = old.state_dict()
    shapes = {name: error.shape for name, error in state["carried"].items()}
    assert shapes == {"w": (30, 20), 3: (50,), ("head", 0): (9,), ("head", 1): ()}
    owed = comm.all_reduce(state["carried"]["w"], "mean")
    assert owed.any()
    for _ in range(2):
        old.reduce(grads)  # Does not reach into the state.
    del state["carried"][3]

    new = GradientSync(comm, bucket_bytes=1, compression=TopK(1))
    new.load_state_dict(state)
    np.testing.assert_equal(new.state_dict(), state)
    state["carried"]["w"][...] = 0  # Nor does the state reach into an object.
    results = new.reduce({"head": grads["head"], 3: np.zeros(50, "f2"), "w": 0 * grads["w"]})
    np.testing.assert_equal(results["w"], owed)
    assert not results[3].any()


@pytest.mark.ranks(2)  # The processes that have imported torch already.
@pytest.mark.needs("torch")
def test_torch_loads_the_state_of_tensors_by_default(comm):
    import torch

    grads = {"w": torch.randn(8, 5), np.int64(2): [torch.randn(7).bfloat16()]}
    old, new = (GradientSync(comm, compression="int8") for _ in range(2))
    old.reduce(grads)
    for source in (old, new):
        torch.save(source.state_dict(), file := io.BytesIO())
        new.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    torch.testing.assert_close(new.reduce(grads), old.reduce(grads), rtol=0, atol=0)
    torch.testing.assert_close(new.state_dict(), old.state_dict(), rtol=0, atol=0)


@pytest.mark.ranks(2)
def test_random_k_needs_every_rank_at_the_same_step(comm):
    sync, state = GradientSync(comm, compression=RandomK(0.5)), {"version": 1, "carried": {}}
    for _ in range(2):
        sync.load_state_dict(state | {"steps": comm.rank})
        with pytest.raises(rm.MismatchError, match="disagree on the steps"):
            sync.reduce(np.ones(4))
        sync.load_state_dict(state | {"steps": 7})
        assert sync.reduce(np.ones(4)).sum() == 2


@pytest.mark.ranks(2)
def test_a_state_that_does_not_fit_the_gradients(comm):
    for compression, carried, message in [
        ("int8", {"v": np.ones(4)}, "gradient 'v', but no gradient has that name"),
        ("int8", {"w": np.ones(1)}, r"gradient 'w', but that gradient is float64\[4\]"),
        (None, {"w": np.ones(4)}, "compression=None carries nothing"),
    ]:
        sync = GradientSync(comm, compression=compression)
        blank = sync.state_dict()
        if comm.rank:
            sync.load_state_dict(blank | {"carried": carried})
        with pytest.raises(ValueError if comm.rank else rm.MismatchError, match=message):
            sync.reduce({"w": np.ones(4)})
        sync.load_state_dict(blank)
        sync.reduce({"w": np.ones(4)})
        with pytest.raises(ValueError, match=message):
            sync.load_state_dict(blank | {"carried": carried})


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda state: None, TypeError, "state must be a dict"),
        (lambda state: {}, ValueError, "state has no 'version'"),
        (lambda state: state | {"version": 2}, ValueError, "format version 2"),
        (lambda state: state | {"steps": -1}, ValueError, "steps'] must be from 0"),
        (lambda state: state | {"carried": []}, TypeError, "carried'] must be a dict"),
        (lambda state: state | {"carried": {"w": np.arange(2)}}, TypeError, "'w' must hold real"),
        (lambda state: state | {"carried": {"w": np.nan}}, ValueError, "'w' holds inf or NaN"),
    ],
)
def test_a_damaged_state(comm, change, error, message):
    sync = GradientSync(comm, compression="int8")
    with pytest.raises(error, match=message):
        sync.load_state_dict(change(sync.state_dict()))
