import time

import numpy as np
import pytest
from comparing import assert_same, assert_same_on_all_ranks
from configurations import CONFIGURATIONS
from rank_pool import RankPool

import rankmesh as rm
from examples import digits
from rankmesh import pytest_plugin
from rankmesh.gradients import GradientSync, RandomK, TopK
from rankmesh.gradients.sparse import find_largest

COMPRESSIONS = ["float16", "bfloat16", "int8", TopK(0.1), RandomK(0.1)]
# The error of one rounding, relative to the largest element near by.
ROUNDING = {"float16": 2**-11, "bfloat16": 2**-8, "int8": 1 / 254}
SHAPES = {"w": (70, 31), "b": (31,), "scalar": (), "empty": (0,), "long": (70_001,)}


def gradients_of(rank, step, dtype="f4"):
    rng = np.random.default_rng([rank, step])
    return {name: np.asarray(rng.normal(size=shape), dtype) for name, shape in SHAPES.items()}


def check_that_nothing_is_lost(comm, compressions):
    """What has been delivered and what is carried add up to what was given."""
    shuffler = np.random.default_rng(comm.rank)
    cases = [("mean", "f4", 2**20), ("sum", "f8", 1)]
    for compression in compressions:
        for op, dtype, bucket_bytes in cases:
            sync = GradientSync(comm, op=op, bucket_bytes=bucket_bytes, compression=compression)
            owed = dict.fromkeys(SHAPES, np.float64(0))
            for step in range(3):
                grads = gradients_of(comm.rank, step, dtype)
                for name in shuffler.permutation(list(grads)):
                    sync.add(name, grads[name])
                for name, result in sorted(sync.wait().items()):
                    assert (result.dtype, result.shape) == (dtype, SHAPES[name])
                    assert_same_on_all_ranks(comm, result, compression)
                    share = result.astype("f8") / (comm.size if op == "sum" else 1)
                    owed[name] = owed[name] + grads[name] - share
            carried = sync.state_dict()["carried"]
            assert np.abs(carried["long"]).max() > 1e-4
            for name in ("w", "b", "scalar", "long"):
                lost = comm.all_reduce(owed[name] - carried[name])
                assert np.abs(lost).max() < (1e-5 if dtype == "f4" else 1e-13), compression


@pytest.mark.ranks(2, 3, 4)
def test_nothing_is_lost_and_all_ranks_get_the_same_bits(comm):
    check_that_nothing_is_lost(comm, COMPRESSIONS)


@pytest.mark.ranks(4)
def test_equal_hosts_sum_within_themselves_first(comm):
    for hosts, rounds in [("AABB", 2), ("ABBA", 2), ("AAAB", 1), ("ABCD", 1)]:
        with pytest.MonkeyPatch.context() as patch:
            host = hosts[comm.rank]
            patch.setattr(rm.Communicator, "split_by_host", lambda self, at=host: self.split(at))
            check_that_nothing_is_lost(comm, ["int8"])
            sync = GradientSync(comm, compression="int8")
            sync.reduce(np.ones(100_000, "f4"))
            assert len(sync._wire.levels.rounds) == rounds
            assert sync.bytes_sent == pytest.approx(100_000, rel=0.01)


@pytest.mark.exhaustive
@pytest.mark.parametrize("configuration", CONFIGURATIONS[1:], ids=lambda each: each.name)
def test_nothing_is_lost_on_the_other_engines(configuration):
    pytest_plugin._pickle_by_value(__name__)
    pool = RankPool(configuration, 6, {})
    for size in (4, 6):  # Interleaved hosts are unequal at 4 ranks, and equal at 6.
        pool.call(size, check_that_nothing_is_lost, COMPRESSIONS)
    pool.close()


@pytest.mark.ranks(2, 3)
def test_ranks_that_add_at_different_speeds_stay_in_step(comm):
    """Each starts the later stages of a bucket at other moments, amid buckets that have none."""
    pauses = np.random.default_rng(comm.rank)
    grads = [np.full(40, comm.rank + index, "f4" if index % 3 else "i4") for index in range(12)]
    sync = GradientSync(comm, op="sum", bucket_bytes=1, compression="float16")
    for _ in range(10):
        for index, grad in enumerate(grads):
            sync.add(index, grad)
            time.sleep(pauses.choice([0, 0, 0.002]))
        for index, result in sync.wait().items():
            assert (result == sum(range(index, index + comm.size))).all()


@pytest.mark.ranks(3)
def test_a_narrow_format_is_as_accurate_at_any_magnitude(comm):
    """Each gradient lies next to a much larger one, and all but one outside float16's range."""
    for dtype, magnitudes in [("f4", [1e36, 1e-30, 1e6, 1, 1e-9]), ("f8", [1e300, 1e-300])]:
        unit = np.random.default_rng(0).uniform(-1, 1, (comm.size, 700))
        grads = [(unit[comm.rank] * each).astype(dtype) for each in magnitudes]
        for compression, rounding in ROUNDING.items():
            sync = GradientSync(comm, compression=compression)
            for result, magnitude in zip(sync.reduce(grads), magnitudes, strict=True):
                assert np.abs(result / magnitude - unit.mean(0)).max() < 2 * rounding
            assert sync.bytes_sent < 0.52 * sum(grad.nbytes for grad in grads)


@pytest.mark.ranks(2)
def test_the_largest_floats_stay_finite(comm):
    for compression in COMPRESSIONS:
        for dtype in ("f2", "f4", "f8"):
            largest = np.finfo(dtype).max
            sync = GradientSync(comm, op="sum", compression=compression)
            grad = np.array([largest, -largest, 1] * 10, dtype) * (comm.rank == 1)
            for _ in range(4):
                assert np.isfinite(sync.reduce(grad)).all(), (compression, dtype)


@pytest.mark.ranks(2, 3)
def test_inf_and_nan_reach_every_rank_and_leave_no_trace(comm):
    for compression in COMPRESSIONS:
        sync, twin = (GradientSync(comm, compression=compression) for _ in range(2))
        for step, (name, bad) in enumerate([("b", np.inf), ("long", np.nan), ("w", -np.inf)]):
            grads = gradients_of(comm.rank, 9)
            if comm.rank == step % comm.size:
                grads[name].flat[5] = bad
            results = sync.reduce(grads)
            np.testing.assert_equal(results[name].flat[5], bad)
            for each, grad in grads.items():
                np.testing.assert_allclose(results[each], comm.all_reduce(grad, "mean"), atol=1e-6)
            grads = gradients_of(comm.rank, step)
            np.testing.assert_equal(sync.reduce(grads), twin.reduce(grads))


@pytest.mark.ranks(3)
def test_top_k_sends_each_ranks_largest(comm):
    sync = GradientSync(comm, op="sum", compression=TopK(0.01))
    everyone = np.random.default_rng(0).normal(size=(comm.size, 5000)).astype("f4")
    floors = np.sort(np.abs(everyone))[:, [-50]]
    assert_same(sync.reduce(everyone[comm.rank]), sum(everyone * (np.abs(everyone) >= floors)) + 0)
    assert sync.bytes_sent == 50 * 8


def test_finding_the_largest_whatever_the_sample_says():
    noise = np.random.default_rng(0).random(20_000)
    in_sample = np.arange(len(noise)) % 61 == 0
    for magnitudes in (noise, noise * 0, noise.round(1), noise + in_sample, noise * ~in_sample):
        for count in (1, 200, 5000, len(noise)):
            chosen = find_largest(magnitudes, count)
            assert len(set(chosen)) == count
            assert_same(np.sort(magnitudes[chosen]), np.sort(magnitudes)[-count:])


@pytest.mark.ranks(2)
def test_random_k_gives_every_element_its_turn(comm):
    sync = GradientSync(comm, compression=RandomK(0.125))
    sent = np.array([sync.reduce(np.ones(800, "f4")) != 0 for _ in range(8)])
    assert (sent.sum(axis=0) == 1).all()
    assert (sent.sum(axis=1) == 100).all()
    assert len(set(np.diff(np.flatnonzero(sent[0])))) > 5
    assert sync.bytes_sent == 8 * 100 * 4


@pytest.mark.ranks(2)
def test_what_a_compression_cannot_shrink_goes_as_it_is(comm):
    grads = [np.arange(9) * 1001, np.full(9, 1 / 3 + 1j), np.full(9, 1 / 3, "f2")]
    sync = GradientSync(comm, op="sum", compression="bfloat16")
    for result, grad in zip(sync.reduce(grads), grads, strict=True):
        assert_same(result, 2 * grad)
    assert sync.state_dict()["carried"] == {}


@pytest.mark.ranks(2, 3, 4)
def test_bytes_sent_is_what_the_communicator_was_handed(comm):
    handed = []

    def counting(method):
        def call(self, x, *args, **keywords):
            handed.append(x.nbytes)
            return method(self, x, *args, **keywords)

        return call

    ballot_bytes = 32
    with pytest.MonkeyPatch.context() as patch:
        for name in ("all_reduce", "all_gather", "all_to_all"):
            patch.setattr(rm.Communicator, name, counting(getattr(rm.Communicator, name)))
        for compression, ratio in zip(COMPRESSIONS, (2, 2, 4, 5, 10), strict=True):
            handed.clear()
            sync = GradientSync(comm, compression=compression)
            sync.reduce(np.ones(100_000, "f4"))
            assert sync.bytes_sent == sum(handed) - ballot_bytes
            assert 400_000 / sync.bytes_sent == pytest.approx(ratio, rel=0.01)


@pytest.fixture(scope="module")
def data():
    return digits.load_data()


def train(comm, images, labels, compression):
    """The accuracy on the held-out digits, and the bytes sent."""
    images, held = images.astype("f4"), digits.HELD_OUT
    w1, b1, w2, b2 = weights = [each.astype("f4") for each in digits.initial_weights()]
    sync = GradientSync(comm, op="sum", compression=compression)
    for _ in range(digits.EPOCHS):
        for batch_x, batch_y in digits.batches(images[held:], labels[held:]):
            x, y = batch_x[comm.rank :: comm.size], batch_y[comm.rank :: comm.size]
            hidden = np.maximum(x @ w1 + b1, 0)
            _, grads = digits.backward(x, y, hidden, hidden @ w2 + b2, w2)
            totals = sync.reduce([grad.astype("f4") for grad in grads])
            for weight, total in zip(weights, totals, strict=True):
                weight -= digits.RATE / len(batch_x) * total
    guesses = (np.maximum(images[:held] @ w1 + b1, 0) @ w2 + b2).argmax(axis=1)
    return np.mean(guesses == labels[:held]), sync.bytes_sent


def check_training(comm, data):
    accuracy, nbytes = train(comm, *data, None)
    assert accuracy > 0.95
    savings = {"float16": 1.95, "bfloat16": 1.95, "int8": 3.9, TopK(0.01): 20, RandomK(0.1): 9.9}
    for compression, saving in savings.items():
        lossy_accuracy, lossy_nbytes = train(comm, *data, compression)
        assert abs(lossy_accuracy - accuracy) <= 0.01, compression
        assert nbytes / lossy_nbytes >= saving, compression


@pytest.mark.exhaustive
@pytest.mark.ranks(2, 3, 4)
def test_the_digits_network_learns_as_well_on_fewer_bytes(comm, data):
    check_training(comm, data)
