"""Where the CPU time of a run goes, with that of every process it starts: pytest -p cpu_times

Ranks that several tests share are charged to whichever test is running.
"""

import contextlib
import os
import re
from collections import Counter
from pathlib import Path

import pytest

MOST_SHOWN = 40
charged = 0.0
seconds_by_test = Counter()


def seconds_of(pid):
    """Of a process and its descendants. One that ends meanwhile may be missed this once."""
    seconds = 0.0
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        seconds = sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")
        for thread in os.listdir(f"/proc/{pid}/task"):
            children = Path(f"/proc/{pid}/task/{thread}/children").read_text().split()
            seconds += sum(map(seconds_of, children))
    return seconds


def pytest_collection_finish():
    global charged
    charged = seconds_of(os.getpid())


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(call):
    global charged
    report = yield
    if call.when == "teardown":
        report.cpu_seconds = max(seconds_of(os.getpid()) - charged, 0)
        charged += report.cpu_seconds
    return report


def pytest_runtest_logreport(report):
    seconds_by_test[re.split(r"[\[@]", report.nodeid)[0]] += getattr(report, "cpu_seconds", 0)


def pytest_terminal_summary(terminalreporter):
    for title, parts in ("test", r".*"), ("file", r"[^:]*"), ("directory", r".*/"):
        totals = Counter()
        for test, seconds in seconds_by_test.items():
            totals[re.match(parts, test)[0]] += seconds
        terminalreporter.section(f"{totals.total():.0f} s of CPU time, by {title}")
        for name, seconds in totals.most_common(MOST_SHOWN):
            terminalreporter.line(f"{seconds:6.1f}  {name}")
