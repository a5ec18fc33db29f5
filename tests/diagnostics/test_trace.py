import json
import sys

import jobs
import pytest

PROGRAM = """
    comm = {}
    comm.all_reduce(1.5)
    requests = [comm.irecv(1 - comm.rank), comm.isend(1, 1 - comm.rank)]
    rm.wait_all(requests)
    comm.barrier()
    if comm.rank == 1:
        {}
    comm.barrier()
"""
KILL = "os.kill(os.getpid(), signal.SIGKILL)"


def read_tracks(path):
    """Each rank's events, once their nesting and their order have been checked."""
    events = json.loads(path.read_text())["traceEvents"]
    names = {each["pid"]: each["args"]["name"] for each in events if each["name"] == "process_name"}
    assert names == {0: "rank 0", 1: "rank 1"}
    tracks = [[each for each in events if each["pid"] == rank] for rank in names]
    for track in tracks:
        spans = [each for each in track if each["ph"] in "BE"]
        assert [each["ph"] for each in spans] == list("BE") * (len(spans) // 2)
        assert [each["ts"] for each in spans] == sorted(each["ts"] for each in spans)
        assert [each["name"] for each in spans[:4:2]] == ["all_reduce", "barrier"]
        assert spans[0]["args"]["line"] == "job.py:3"
        begun, ended = ([e["id2"]["local"] for e in track if e["ph"] == ph] for ph in "be")
        assert len(begun) == 2 and sorted(begun) == sorted(ended)
    return tracks


def ending_of(track):
    return [each["name"] for each in track if each["ph"] == "i"]


@pytest.mark.parametrize(
    ("statement", "cause"),
    [
        ("pass", "has finished"),
        ("1 / 0", "raised ZeroDivisionError: division by zero"),
        (KILL, "was killed by SIGKILL"),
    ],
)
def test_under_the_launcher(tmp_path, statement, cause):
    jobs.run(tmp_path, 2, PROGRAM.format("rm.world()", statement), "--trace", "trace.json")
    first, second = read_tracks(tmp_path / "trace.json")
    assert ending_of(second) == [cause]
    assert (cause in first[-1]["args"].get("error", "")) == (statement != "pass")


@pytest.mark.parametrize("statement", ["pass", "1 / 0", KILL])
def test_under_connect(tmp_path, statement):
    join = "rm.connect('store', rank, 2, trace='trace.json')"
    jobs.run_each(tmp_path, range(2), PROGRAM.format(join, statement))
    first, second = read_tracks(tmp_path / "trace.json")
    assert len(ending_of(first)) == len(ending_of(second)) == 1


def test_under_launch(tmp_path):
    source = """
        def main(comm):
            comm.all_reduce(1.5)
            rm.wait_all([comm.irecv(1 - comm.rank), comm.isend(1, 1 - comm.rank)])
            comm.barrier()
        rm.launch(main, 2, trace="trace.json")
    """
    assert jobs.python(tmp_path, source).lines == []
    read_tracks(tmp_path / "trace.json")


def test_subprocess_does_not_overwrite_it(tmp_path):
    child = [sys.executable, "-c", "import rankmesh; rankmesh.world().barrier()"]
    source = f"rm.world(); subprocess.run({child}); print(os.path.exists('trace.json'))"
    assert jobs.python(tmp_path, source, env={"RANKMESH_TRACE": "trace.json"}).lines == ["False"]
    assert "rank 0" in (tmp_path / "trace.json").read_text()
