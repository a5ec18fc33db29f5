import numpy as np
import pytest

import rankmesh as rm
from examples import experts


def token_by_token(tokens, scores):
    """The layer's output, and how many tokens each expert saw."""
    weights = [experts.make_expert(number) for number in range(scores.shape[1])]
    output, loads = np.zeros_like(tokens), [0] * len(weights)
    for token, score, row in zip(tokens, scores, output, strict=True):
        chosen = sorted(range(len(score)), key=score.__getitem__)[-experts.TOP :]
        for number in chosen:
            w1, w2 = weights[number]
            gate = np.exp(score[number]) / np.exp(score[chosen]).sum()
            row += gate * (np.maximum(token @ w1, 0) @ w2)
            loads[number] += 1
    return output, loads


@pytest.mark.ranks(1, 2, 4)
@pytest.mark.parametrize(
    "popularity",
    [experts.POPULARITY.tolist(), [0, 0] + [-np.inf] * 6, [1, 0, -1]],
    ids=["one idle expert", "all to one rank", "a rank without experts"],
)
def test_the_output_is_that_of_one_process(comm, popularity):
    rng = np.random.default_rng(0)
    tokens = rng.normal(size=(50, experts.WIDTH))
    scores = rng.normal(size=(50, len(popularity))) + popularity
    # Uneven, and on four ranks one of them brings no tokens.
    mine = np.split(np.arange(50), [7, 7, 30][: comm.size - 1])[comm.rank]
    share = rm.partition(len(popularity), comm.size)[comm.rank]
    held = {number: experts.make_expert(number) for number in share}

    output, loads = experts.mixture(comm, held, tokens[mine], scores[mine])

    expected, expected_loads = token_by_token(tokens, scores)
    np.testing.assert_allclose(output, expected[mine], rtol=0, atol=1e-12)
    assert loads == [expected_loads[number] for number in share]


@pytest.mark.parametrize(
    ("ranks", "ep"),
    [(4, 2), *(pytest.param(*case, marks=pytest.mark.exhaustive) for case in [(4, 4), (6, 3)])],
)
def test_the_script_matches_one_process_however_ep_is_laid(run_example, ranks, ep):
    rng = np.random.default_rng(experts.EXPERTS)
    router = rng.normal(0, 0.2, (experts.WIDTH, experts.EXPERTS))
    tokens = rng.normal(size=(experts.SEQUENCES * experts.LENGTH, experts.WIDTH))
    output, loads = token_by_token(tokens, tokens @ router + experts.POPULARITY)
    assert loads.count(0) == 1

    result = run_example("experts.py", ranks, "--ep", str(ep))

    assert result.returncode == 0, result.stderr
    _, table, norm = result.stdout.split("\n\n")
    assert [int(line.split()[2]) for line in table.splitlines()[1:]] == loads
    assert float(norm.split()[-1]) == pytest.approx(np.linalg.norm(output), abs=1e-7)
