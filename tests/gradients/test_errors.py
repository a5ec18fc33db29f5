import numpy as np
import pytest

import rankmesh as rm
from rankmesh.gradients import GradientSync, RandomK, TopK

# What one rank does to its gradients, and what the error must then say.
SLIPS = [
    (lambda grads: grads.pop("a"), r"gradient 'a'.*\n.*float32\[20, 3\].*\n  rank 1 +missing"),
    (lambda grads: grads.update(c=None), "gradient 'c'"),
    (lambda grads: grads.update(extra=np.ones(2)), "gradient 'extra'"),
    (lambda grads: grads.update(b=grads["b"].T), r"gradient 'b'.*\n.*\n.*float32\[3, 20\]"),
    (lambda grads: grads.update(b=grads["b"][:1]), "gradient 'b'"),
    (lambda grads: grads.update(c=grads["c"].astype("f8")), "gradient 'c'.*\n.*\n.*float64"),
    (lambda grads: grads.clear(), "gradient 'a'"),
]


def gradients_of(rank, step):
    rng = np.random.default_rng([rank, step])
    return {name: rng.normal(size=(20, 3)).astype("f4") for name in "abc"}


@pytest.mark.ranks(2, 3)
def test_ranks_whose_gradients_differ_are_told_which_and_lose_nothing(comm):
    for compression in (None, "int8", TopK(0.1), RandomK(0.1)):
        sync, twin = (GradientSync(comm, bucket_bytes=300, compression=compression) for _ in "ab")
        for step in range(3):
            for slip, message in SLIPS:
                grads = gradients_of(comm.rank, 99)
                if comm.rank == 1:
                    slip(grads)
                for name, grad in grads.items():
                    sync.add(name, grad)
                with pytest.raises(rm.MismatchError, match=message) as caught:
                    sync.wait()
                assert "test_errors.py:" in str(caught.value)
            grads = gradients_of(comm.rank, step)
            np.testing.assert_equal(sync.reduce(grads), twin.reduce(grads))
            np.testing.assert_equal(sync.state_dict(), twin.state_dict())


@pytest.mark.ranks(3)
def test_ranks_whose_settings_differ(comm):
    for name, usual, odd in [
        ("op", "mean", "sum"),
        ("bucket_bytes", 100, 200),
        ("compression", None, "int8"),
        ("compression", TopK(0.1), TopK(0.2)),
        ("compression", TopK(0.1), RandomK(0.1)),
    ]:
        sync = GradientSync(comm, **{name: odd if comm.rank == 2 else usual})
        with pytest.raises(rm.MismatchError, match=f"disagree on the {name}") as caught:
            sync.reduce(np.ones(3))
        assert f"{name}={odd!r}" in str(caught.value)


@pytest.mark.ranks(2)
def test_all_ranks_changing_their_gradients_alike(comm):
    sync, many = GradientSync(comm), dict.fromkeys(range(8), 1.0)
    sync.reduce(many)
    with pytest.raises(ValueError, match=r"gradient 0 was float64\[\], and is missing") as caught:
        sync.wait()
    assert str(caught.value).endswith("and 3 more")
    with pytest.raises(ValueError, match=r"gradient 'new' was missing, and is int64\[\]"):
        sync.reduce(many | {"new": 1})
    assert sync.reduce(many) == many


@pytest.mark.ranks(2)
def test_a_rank_that_refuses_its_tree_tells_the_others(comm):
    sync = GradientSync(comm, bucket_bytes=1)
    for _ in range(2):
        expected = TypeError if comm.rank else rm.MismatchError
        with pytest.raises(expected, match=r"gradient \(1, 'x'\) must be an array"):
            sync.reduce([1.0, {"x": "text" if comm.rank else 2.0}])
        assert sync.reduce([1.0, {"x": 2.0}]) == [1.0, {"x": 2.0}]


@pytest.mark.ranks(2)
def test_a_rank_that_gives_up_ends_the_others_wait(comm):
    if comm.rank:
        with pytest.raises(ValueError, match="bucket_bytes"):
            GradientSync(comm, bucket_bytes=0)
    else:
        with pytest.raises(rm.PeerError):
            GradientSync(comm).reduce(1.0)

    sync = GradientSync(comm, compression="int8")
    sync.reduce(gradients_of(comm.rank, 0))
    before = sync.state_dict()
    if comm.rank:
        del sync
    else:
        with pytest.raises(rm.PeerError):
            sync.reduce(gradients_of(comm.rank, 1))
        with pytest.raises(rm.Error, match="cut short by PeerError"):
            sync.add("a", 1.0)
        np.testing.assert_equal(sync.state_dict(), before)
    comm.barrier()


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda comm: GradientSync(None), TypeError, "comm must be a Communicator"),
        (lambda comm: GradientSync(comm, op="avg"), ValueError, "op must be one of .*'avg'"),
        (lambda comm: GradientSync(comm, op=np.add), TypeError, "op must be one of"),
        (lambda comm: GradientSync(comm, bucket_bytes=1e6), TypeError, "bucket_bytes must be"),
        (lambda comm: GradientSync(comm, compression="fp16"), ValueError, "'float16'.*not 'fp16'"),
        (lambda comm: GradientSync(comm, compression=TopK), TypeError, "compression must be"),
        (lambda comm: GradientSync(comm, op="max", compression="int8"), ValueError, "'sum' with"),
        (lambda comm: TopK(0), ValueError, "fraction must be above 0"),
        (lambda comm: TopK(float("nan")), ValueError, "fraction must be above 0"),
        (lambda comm: RandomK(10), ValueError, "at most 1, not 10"),
        (lambda comm: RandomK("1%"), TypeError, "fraction must be a number"),
    ],
)
def test_bad_settings(comm, make, error, message):
    with pytest.raises(error, match=message):
        make(comm)


def test_a_refused_gradient_leaves_the_step_as_it_was(comm):
    sync = GradientSync(comm)
    for _ in range(2):
        sync.add("w", 1.0)
        with pytest.raises(ValueError, match="gradient 'w' has been added twice"):
            sync.add("w", 2.0)
        for name in (1.5, ["w"], ("w", None)):
            with pytest.raises(TypeError, match="name must be a string, an integer or a tuple"):
                sync.add(name, 2.0)
        for grad in (np.array(["a"]), np.array([None]), np.zeros(1, "f4,f4")):
            with pytest.raises(TypeError, match=r"gradient 'v' has dtype .* cannot reduce"):
                sync.add("v", grad)
        with pytest.raises(ValueError, match=r"call wait\(\) first"):
            sync.reduce({"w": 1.0})
        with pytest.raises(ValueError, match=r"call wait\(\) first"):
            sync.load_state_dict(sync.state_dict())
        assert sync.wait() == {"w": 1.0}
