"""`launch` in a real Jupyter kernel."""

import re
import sys
import textwrap
from typing import NamedTuple

import jobs
import pytest
from jupyter_client import KernelManager
from jupyter_client.kernelspec import KernelSpec


class Cell(NamedTuple):
    stdout: str
    stderr: str
    value: str | None
    error: str | None  # The traceback, as it is shown.


class Kernel(KernelManager):
    """This interpreter's, whichever kernels the user has registered."""

    kernel_spec = KernelSpec(
        argv=[sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    )


@pytest.fixture
def execute(tmp_path_factory):
    """Runs a cell, and interrupts it once its output has that many lines."""
    home = tmp_path_factory.mktemp("nb")  # The path of a Unix socket must be short.
    kernel = Kernel(transport="ipc", ip=str(home / "ipc"), connection_file=str(home / "k.json"))
    kernel.start_kernel(cwd=home, env=jobs.environment(IPYTHONDIR=home))
    client = kernel.client()

    def execute(source, interrupt_after=None):
        cell = {"stdout": "", "stderr": "", "value": None, "error": None}

        def show(message):
            kind, content = message["msg_type"], message["content"]
            if kind == "stream":
                cell[content["name"]] += content["text"]
                if content["name"] == "stdout" and cell["stdout"].count("\n") == interrupt_after:
                    kernel.interrupt_kernel()
            elif kind == "execute_result":
                cell["value"] = content["data"]["text/plain"]
            elif kind == "error":
                cell["error"] = re.sub(r"\x1b\[[\d;]*m", "", "\n".join(content["traceback"]))

        client.execute_interactive(
            textwrap.dedent(source), output_hook=show, stop_on_error=False, timeout=jobs.TIMEOUT
        )
        return Cell(**cell)

    try:
        client.start_channels()
        client.wait_for_ready(jobs.TIMEOUT)
        yield execute
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)


def test_launch_in_a_kernel(execute):
    execute("""
        import os, sys, time, rankmesh as rm

        def greet(comm):
            print("out", comm.rank, "é")
            os.write(2, b"err\\n")
            return comm.all_reduce(comm.rank + offset)

        def hang(comm):
            print(os.getpid())
            time.sleep(600) if comm.rank else comm.barrier()
    """)

    def assert_works(offset):
        cell = execute(f"offset = {offset}; rm.launch(greet, 2)")
        assert (cell.value, cell.error) == (str([1 + 2 * offset] * 2), None)
        assert sorted(cell.stdout.splitlines()) == ["out 0 é", "out 1 é"]
        assert cell.stderr == "err\n" * 2

    assert_works(0)
    assert_works(10)

    # The interrupt follows the output, which must therefore be shown while the ranks run.
    cell = execute("rm.launch(hang, 2)", interrupt_after=2)
    assert "KeyboardInterrupt" in cell.error
    assert [jobs.state_of(int(pid)) for pid in cell.stdout.split()] == [None, None]
    assert_works(20)

    cell = execute("rm.launch(lambda comm: 1 / comm.rank, 2)")
    assert "ZeroDivisionError" in cell.error
    assert "rm.launch(lambda comm: 1 / comm.rank, 2)" in cell.error.partition("Raised on rank 0")[2]
