"""`@pytest.mark.ranks(2, 4)` runs a test on that many processes, each with its own `comm`.

Keywords of the mark are settings. The test's other fixtures are made once, in pytest's process, and
pickled to every rank. Processes are reused from test to test until one fails.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from rankmesh.comm.communicator import Communicator
    from rankmesh.launcher.launch import Workers

_MOST_IDLE_PROCESSES = 64
_IDLE = pytest.StashKey[dict[tuple[int, str], "Workers"]]()


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "ranks(*counts, **settings): run on each count of processes, with `comm`"
    )
    config.stash[_IDLE] = {}


def pytest_unconfigure(config: pytest.Config) -> None:
    for workers in config.stash.get(_IDLE, {}).values():
        workers.close()


class _Placeholder:
    """Each rank puts its own communicator in its place."""

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"a fixture cannot use comm.{name} in a test marked ranks: fixtures are made in "
            "pytest's own process, so use comm in the test, or in a function that it calls"
        )


@pytest.fixture
def comm(request: pytest.FixtureRequest) -> Iterator["Communicator | _Placeholder"]:
    """The communicator of a test marked `ranks`; one of a single rank for any other test."""
    if request.node.get_closest_marker("ranks"):
        yield _Placeholder()
        return
    from rankmesh.bootstrap.world import world

    with world().dup() as alone:
        yield alone


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if mark := metafunc.definition.get_closest_marker("ranks"):
        if not mark.args or not all(type(count) is int for count in mark.args):
            raise pytest.UsageError(
                f"{metafunc.definition.nodeid}: the ranks mark takes one or more counts, "
                f"such as ranks(2, 4), not {mark.args}"
            )
        metafunc.fixturenames.append("_rank_count")
        metafunc.parametrize("_rank_count", mark.args, ids=lambda count: f"{count}ranks")


def _run_on_rank(
    world: "Communicator", test: Callable[..., Any], fixtures: dict[str, Any]
) -> tuple[str, str] | None:
    """Returns a skip or an expected failure, whose exceptions do not survive pickling."""
    own = world.dup()
    own.name = "world"
    verdict = None
    try:
        result = test(**fixtures | ({"comm": own} if "comm" in fixtures else {}))
        if inspect.iscoroutine(result):
            import asyncio

            asyncio.run(result)
    except pytest.skip.Exception as outcome:
        verdict = "skip", str(outcome.msg)
    except pytest.xfail.Exception as outcome:
        verdict = "xfail", str(outcome.msg)
    except pytest.fail.Exception as outcome:
        raise AssertionError(outcome.msg).with_traceback(outcome.__traceback__) from None
    # Not after a failure: the peers should hear of that, and not that this was freed.
    own.free()
    return verdict


@functools.cache
def _pickle_by_value(module: str) -> None:
    """Ranks then get the test with its assertions rewritten, and need not be able to import it."""
    import cloudpickle

    cloudpickle.register_pickle_by_value(sys.modules[module])


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> bool | None:
    mark = pyfuncitem.get_closest_marker("ranks")
    if mark is None:
        return None
    __tracebackhide__ = True
    from rankmesh.bootstrap.pickling import dumps
    from rankmesh.launcher.launch import Workers

    test, values = pyfuncitem.obj, pyfuncitem.funcargs
    _pickle_by_value(test.__module__)
    fixtures = {name: values[name] for name in inspect.signature(test).parameters if name in values}
    if "comm" in fixtures:
        fixtures["comm"] = None
    try:
        payload = dumps((_run_on_rank, (test, fixtures)))
    except Exception as error:
        error.add_note(
            f"The test is pickled for its ranks, with the globals that it uses and its fixtures "
            f"({', '.join(fixtures)})."
        )
        raise

    idle = pyfuncitem.config.stash[_IDLE]
    size = int(str(pyfuncitem.callspec.params["_rank_count"]))
    key = size, repr(sorted(mark.kwargs.items()))
    workers = idle.pop(key, None) or Workers(size, dict(mark.kwargs))
    try:
        outcomes = workers.call(payload)
    except BaseException as error:
        workers.close()
        # The rank's traceback, in a note, is the one that matters.
        raise error.with_traceback(None) from None
    idle[key] = workers
    while sum(size for size, _ in idle) > _MOST_IDLE_PROCESSES:
        idle.pop(next(iter(idle))).close()
    for name, reason in filter(None, outcomes):
        getattr(pytest, name)(reason)
    return True
