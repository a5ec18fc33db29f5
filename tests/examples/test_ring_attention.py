import numpy as np
import pytest

from examples import ring_attention as ring


def attention(queries, keys, values):
    """One position at a time, over the whole of its past."""
    output = np.empty_like(queries)
    for head, position in np.ndindex(queries.shape[:2]):
        past = slice(position + 1)
        scores = keys[head, past] @ queries[head, position] / np.sqrt(queries.shape[-1])
        output[head, position] = np.exp(scores - np.logaddexp.reduce(scores)) @ values[head, past]
    return output


@pytest.mark.ranks(1, 2, 4)
@pytest.mark.parametrize(
    ("length", "scale"),
    [(64, 1), (37, 1), (3, 1), (37, 30)],
    ids=["even", "uneven", "empty blocks", "scores that overflow exp"],
)
def test_the_output_is_that_of_one_process(comm, length, scale):
    whole = np.random.default_rng(0).normal(0, scale, (3, 2, length, 8))
    mine = ring.positions_of(comm.rank, comm.size, length)

    output, _ = ring.ring_attention(comm, *whole[:, :, mine], length)

    np.testing.assert_allclose(output, attention(*whole)[:, mine], rtol=0, atol=1e-9)


def test_ranks_cover_the_sequence_and_share_the_work_evenly():
    shares = [ring.positions_of(rank, 4, 64) for rank in range(4)]
    assert sorted(position for share in shares for position in share) == list(range(64))
    assert len({sum(share) for share in shares}) == 1


@pytest.mark.exhaustive
def test_the_script_gives_the_same_norm_on_any_number_of_ranks(run_example):
    runs = [run_example("ring_attention.py", ranks) for ranks in (1, 3)]
    assert [run.returncode for run in runs] == [0, 0], [run.stderr for run in runs]
    alone, shared = (float(run.stdout.split()[-1]) for run in runs)
    assert shared == pytest.approx(alone, abs=0.011)
