"""Both sides of the everyday benchmark give the result that it expects."""

import jobs
import pytest

CHECK = """
    sys.path.insert(0, sys.argv[2])
    from everyday_rank import CALLS, Everyday

    everyday = Everyday(sys.argv[1])
    wrong = [name for name in CALLS if not everyday.verify(name)]
    if everyday.rank == 0:
        print("wrong:", wrong)
"""


@pytest.mark.exhaustive
@pytest.mark.parametrize("interface", ["rankmesh", "mpi"])
def test_every_call_gives_the_expected_result(tmp_path, interface):
    script = [jobs.write(tmp_path, CHECK), interface, jobs.LOOPBACK.parent]
    if interface == "mpi":
        result = jobs.mpiexec(tmp_path, 2, "-m", "mpi4py", *script)
    else:
        result = jobs.on_loopback(tmp_path, "torch", *jobs.RANKMESH, "run", "-n", 2, *script)
    assert (result.code, result.out) == (0, "wrong: []\n"), result.err
