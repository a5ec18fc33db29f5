"""Runs the tests in comm/ and array/ on every engine.

A test takes part if it is marked `ranks` or uses the `launch` fixture. On shm the package's own
plugin runs it. Elsewhere it goes to a `RankPool`, and tests that share a pool run together, so that
each pool is started once and only one is alive.

Except under --every-engine, those ranks and the ones of `rm.launch` come from a `ForkServer`.
"""

import functools
import inspect
import sys
from importlib.util import find_spec
from pathlib import Path

import jobs
import pytest
import selection
from configurations import CONFIGURATIONS, SHM
from forking import ForkServer, forking_ranks
from rank_pool import RankPool

import rankmesh as rm
from rankmesh import pytest_plugin

SUITES = [Path(__file__).with_name(name) for name in ("comm", "array")]
NEED_TORCH = [Path(__file__).with_name(name) for name in ("training", "gpu")]
# These are about how processes start and end.
NEED_FRESH_RANKS = [Path(__file__).with_name(name) for name in ("runtime", "cli", "packaging")]
POOL = pytest.StashKey[RankPool]()
SERVERS = pytest.StashKey[dict[bool, ForkServer]]()  # By whether they have imported torch.


def pytest_addoption(parser):
    parser.addoption(
        "--engine",
        action="append",
        choices=[each.name for each in CONFIGURATIONS],
        help="run only the conformance tests of this configuration; may be repeated",
    )
    parser.addoption(
        "--every-engine",
        action="store_true",
        help="run each test in full, on each engine, at each rank count and on fresh processes",
    )


def pytest_configure(config):
    for marker in selection.MARKERS:
        config.addinivalue_line("markers", marker)
    config.stash[SERVERS] = {}


def configuration_of(item):
    return selection.parameters_of(item).get("configuration")


def pool_name_of(item):
    """Empty for a test that uses no shared pool."""
    ranks = item and item.get_closest_marker("ranks")
    if not ranks or configuration_of(item) in (None, SHM):
        return ""
    settings = [f"{name}={value}" for name, value in sorted(ranks.kwargs.items())]
    return ",".join([configuration_of(item).name, *settings])


def pytest_generate_tests(metafunc):
    test = metafunc.definition
    takes_part = test.get_closest_marker("ranks") or "launch" in metafunc.fixturenames
    if takes_part and test.path.parent in SUITES:
        if "configuration" not in metafunc.fixturenames:
            metafunc.fixturenames.append("configuration")
        metafunc.parametrize("configuration", CONFIGURATIONS, ids=lambda each: each.name)


def is_selected(item):
    configuration, options = configuration_of(item), item.config.option
    if configuration is None:
        is_left_out = item.get_closest_marker("exhaustive") and not options.every_engine
        return not (options.engine or is_left_out)
    return (
        (not options.engine or configuration.name in options.engine)
        and selection.applies(item, configuration)
        and (options.every_engine or selection.is_in_default_run(item, configuration))
    )


@pytest.hookimpl(tryfirst=True)  # Before xdist reads the groups.
def pytest_collection_modifyitems(config, items):
    selected = list(filter(is_selected, items))
    if not config.option.every_engine:
        selected = selection.sample(selected)
    items[:] = sorted(selected, key=pool_name_of)
    if config.pluginmanager.hasplugin("xdist"):
        for item in items:
            if not item.get_closest_marker("xdist_group") and (group := processes_of(item)):
                item.add_marker(pytest.mark.xdist_group(group))


def processes_of(item):
    """Names the ranks that it shares with other tests, which only one worker should start."""
    ranks = item.get_closest_marker("ranks")
    if pool_name_of(item) or not ranks:
        return pool_name_of(item)
    settings = [f"{name}={value}" for name, value in sorted(ranks.kwargs.items())]
    return ",".join([str(item.callspec.params["_rank_count"]), *settings])


def needs_of(item):
    modules = [name for mark in item.iter_markers("needs") for name in mark.args]
    is_on_gloo = (configuration_of(item) or SHM).launcher == "torchrun"
    return modules + ["torch"] * (is_on_gloo or item.path.parent in NEED_TORCH)


@pytest.hookimpl(tryfirst=True)  # Before any fixture.
def pytest_runtest_setup(item):
    jobs.require(*needs_of(item))


def has_fresh_ranks(item):
    return (
        item.config.option.every_engine
        or item.path.parent in NEED_FRESH_RANKS
        or item.get_closest_marker("measures_memory")
    )


def get_server(config, with_torch):
    servers = config.stash[SERVERS]
    if with_torch not in servers:
        servers[with_torch] = ForkServer(with_torch)
    return servers[with_torch]


def server_for(item):
    """Torch slows every fork and exit, so only the ranks that will use it start with it."""
    name = processes_of(item)
    sharers = [each for each in item.session.items if processes_of(each) == name]
    is_used = any("torch" in needs_of(each) for each in (sharers if name else [item]))
    return get_server(item.config, is_used and bool(find_spec("torch")))


def python_for(item):
    return [sys.executable] if has_fresh_ranks(item) else server_for(item).python


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    if has_fresh_ranks(item):
        return (yield)
    with forking_ranks(functools.cache(lambda: server_for(item).address)):
        return (yield)


def pool_for(item):
    pool = item.config.stash.get(POOL, None)
    if not (pool and pool.is_alive):
        name = pool_name_of(item)
        sharers = [each for each in item.session.items if pool_name_of(each) == name]
        size = max(each.callspec.params["_rank_count"] for each in sharers)
        settings = item.get_closest_marker("ranks").kwargs
        pool = RankPool(configuration_of(item), size, settings, python_for(item))
        item.config.stash[POOL] = pool
    return pool


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if not pool_name_of(pyfuncitem):
        return None
    test, values = pyfuncitem.obj, pyfuncitem.funcargs | {"comm": None}
    pytest_plugin._pickle_by_value(test.__module__)
    fixtures = {name: values[name] for name in inspect.signature(test).parameters}
    size = pyfuncitem.callspec.params["_rank_count"]
    outcomes = pool_for(pyfuncitem).call(size, pytest_plugin._run_on_rank, test, fixtures)
    for name, reason in filter(None, outcomes):
        getattr(pytest, name)(reason)
    return True


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item, nextitem):
    """A pool that does not end cleanly is an error of its last test."""
    try:
        return (yield)
    finally:
        pool = item.config.stash.get(POOL, None)
        if pool and pool.is_alive and pool_name_of(nextitem) != pool_name_of(item):
            pool.close()


def pytest_unconfigure(config):
    if pool := config.stash.get(POOL, None):
        pool.kill()
    for server in config.stash[SERVERS].values():
        server.close()


@pytest.fixture(scope="session")
def python_with_torch(pytestconfig):
    """In the place of `sys.executable`, for a script that would begin by importing torch."""
    jobs.require("torch")
    if pytestconfig.option.every_engine:
        return [sys.executable]
    return get_server(pytestconfig, with_torch=True).python


@pytest.fixture
def launching_python(request):
    """In the place of `sys.executable`, for a program that starts ranks, when how is no matter."""
    if has_fresh_ranks(request.node):
        return [sys.executable]
    return server_for(request.node).python_with_forked_ranks


@pytest.fixture
def launch(request, configuration):
    """Like `rm.launch`, for tests in which ranks must really exit."""
    if configuration == SHM:
        return rm.launch
    pytest_plugin._pickle_by_value(request.module.__name__)
    python = python_for(request.node)
    return lambda function, size: RankPool(configuration, size, {}, python).call(
        size, function, is_last=True
    )


@pytest.fixture
def thinning(request, configuration):
    """What a property test divides its number of cases by."""
    if request.config.option.every_engine:
        return 1
    is_cheap = configuration == SHM and selection.parameters_of(request.node)["_rank_count"] <= 3
    return 3 if is_cheap else 6
