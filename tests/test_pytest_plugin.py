"""One inner pytest run, whose reports the tests here read."""

import sys
from xml.etree import ElementTree

import jobs
import pytest

# The inner run starts a dozen jobs in a row, so one job's patience is too little.
INNER_SECONDS = 3 * jobs.TIMEOUT

pytestmark = [pytest.mark.xdist_group("inner-run"), pytest.mark.timeout(INNER_SECONDS + 30)]

SUITE = """
import pytest

@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("value", [3, 4])
def test_sum(comm, value, tmp_path):
    assert comm.all_reduce(value) == value * comm.size
    assert comm.broadcast_object(tmp_path) == tmp_path
    with open(f"pids-{comm.size}", "a") as file:
        print(os.getpid(), file=file)

@pytest.mark.ranks(2)
class TestOnTwo:
    def test_leaves_a_message(self, comm):
        comm.send(1, 1 - comm.rank)
        comm.barrier()

    def test_starts_clean(self, comm):
        assert comm.probe(block=False) is None

    async def test_awaits(self, comm):
        assert await comm.all_reduce(1, async_op=True) == 2

    def test_skips(self, comm):
        pytest.skip("not today")

    @pytest.mark.xfail(strict=True, raises=ZeroDivisionError)
    def test_expected(self, comm):
        1 / comm.rank

    def test_asserts(self, comm):
        print("said by", comm.rank)
        assert [comm.rank, 5] == [0, 5]
        comm.barrier()

    def test_does_not_raise(self, comm):
        with pytest.raises(KeyError):
            pass

    def test_one_rank_returns_early(self, comm):
        if comm.rank:
            comm.barrier()

    def test_exits(self, comm):
        if comm.rank:
            sys.exit(0)

    def test_after_failures(self, comm):
        comm.barrier()

    def test_unpicklable_fixture(self, comm, capfd):
        pass

    def test_fixture_uses_comm(self, rank):
        pass

@pytest.fixture
def rank(comm):
    return comm.rank

@pytest.mark.ranks(2, max_message_bytes=64)
def test_settings(comm):
    with pytest.raises(ValueError, match="max_message_bytes"):
        comm.send(bytearray(65), comm.rank)

@pytest.mark.ranks(2)
def test_no_comm():
    assert rm.world().size == 2

def test_unmarked(comm):
    assert comm.size == 1
"""


def run_pytest(directory, source):
    jobs.write(directory, source, "test_inner.py")
    flags = ["-p", "rankmesh.pytest_plugin", "--strict-markers", "--junitxml=report.xml"]
    command = [sys.executable, "-m", "pytest", *flags, "-o", "junit_logging=system-out"]
    with jobs.Started(command, directory, env={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": 1}) as inner:
        inner.wait(INNER_SECONDS)
        return inner.finish()


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("inner")
    run_pytest(directory, SUITE)
    return directory


@pytest.fixture(scope="module")
def reports(directory):
    """Each inner test's outcome, and all that was said about it."""
    return {
        case.get("name").removeprefix("test_"): (
            next((part.tag for part in case if part.tag != "system-out"), "passed"),
            "".join(case.itertext()),
        )
        for case in ElementTree.parse(directory / "report.xml").iter("testcase")
    }


@pytest.mark.parametrize(
    ("name", "outcome", "texts"),
    [
        ("starts_clean[2ranks]", "passed", []),
        ("awaits[2ranks]", "passed", []),
        ("after_failures[2ranks]", "passed", []),
        ("settings[2ranks]", "passed", []),
        ("no_comm[2ranks]", "passed", []),
        ("unmarked", "passed", []),
        ("skips[2ranks]", "skipped", ["not today"]),
        ("expected[2ranks]", "skipped", []),
        ("asserts[2ranks]", "failure", ["assert [1, 5] == [0, 5]", "on rank 1", "said by 1"]),
        ("does_not_raise[2ranks]", "failure", ["DID NOT RAISE"]),
        ("one_rank_returns_early[2ranks]", "failure", ["rank 0 has freed the communicator"]),
        ("exits[2ranks]", "failure", ["rank 1 exited with code 0"]),
        ("unpicklable_fixture[2ranks]", "failure", ["its fixtures (comm, capfd)"]),
        ("fixture_uses_comm[2ranks]", "error", ["a fixture cannot use comm.rank"]),
    ],
)
def test_outcome(reports, name, outcome, texts):
    assert reports[name][0] == outcome, reports[name][1]
    for text in texts:
        assert text in reports[name][1]


def test_failure_shows_the_test_and_not_the_plugin(reports):
    assert "def pytest_pyfunc_call" not in reports["asserts[2ranks]"][1]
    assert "supervisor" not in reports["asserts[2ranks]"][1]


def test_processes_are_reused_and_then_ended(directory, reports):
    assert [each[0] for name, each in reports.items() if name.startswith("sum[")] == ["passed"] * 4
    pids = (directory / "pids-2").read_text().split()
    assert (len(pids), len(set(pids))) == (4, 2)
    jobs.assert_gone(pids + (directory / "pids-1").read_text().split())


def test_mark_without_a_count(tmp_path):
    result = run_pytest(tmp_path, "import pytest\n@pytest.mark.ranks\ndef test_it(comm): pass")
    assert result.code != 0
    assert "the ranks mark takes one or more counts" in result.out + result.err
