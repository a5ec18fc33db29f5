import os

import jobs
import pytest

import rankmesh as rm
from rankmesh.settings import RULES, Settings, as_environment, resolve, variable_of


@pytest.fixture(autouse=True)
def no_variables(monkeypatch):
    for name in RULES:
        monkeypatch.delenv(variable_of(name), raising=False)


def test_defaults():
    assert resolve({}) == Settings()
    assert list(RULES) == list(Settings._fields)


TYPED = [
    ("engine", " SHM ", "shm"),
    ("timeout", "30", 30),
    ("timeout", "0.5", 0.5),
    ("timeout", "30s", 30),
    ("timeout", "250ms", 0.25),
    ("timeout", "2 min", 120),
    ("timeout", "1h", 3600),
    ("timeout", "None", None),
    ("check", "0", False),
    ("check", "Off", False),
    ("reproducible", "TRUE", True),
    ("zero_copy", "no", False),
    ("pool_bytes", "4096", 4096),
    ("pool_bytes", "64KiB", 2**16),
    ("pool_bytes", "1.5 GiB", 3 * 2**29),
    ("pool_bytes", "2G", 2**31),
    ("pool_bytes", "2GB", 2 * 10**9),
    ("pool_bytes", "1e9", 10**9),
    ("pool_bytes", 1e9, 10**9),
    ("pool_bytes", "1_000_000", 10**6),
    ("unexpected_bytes", 0, 0),
    ("streams", "8", 8),
]


@pytest.mark.parametrize(("name", "typed", "meant"), TYPED)
def test_keyword_and_variable(name, typed, meant, monkeypatch):
    expected = Settings(**{name: meant})
    assert resolve({name: typed}) == expected
    monkeypatch.setenv(variable_of(name), str(typed))
    assert resolve({}) == expected
    monkeypatch.setenv(*as_environment({name: typed}).popitem())
    assert resolve({}) == expected


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("engine", "tcp"),
        ("engine", 3),
        ("timeout", 0),
        ("timeout", "-1"),
        ("timeout", "nan"),
        ("timeout", "soon"),
        ("timeout", True),
        ("check", "maybe"),
        ("check", None),
        ("pool_bytes", -1),
        ("pool_bytes", "1.5"),
        ("pool_bytes", "1e999G"),
        ("pool_bytes", "2 parsecs"),
        ("chunk_bytes", 1),
        ("streams", 0),
        ("streams", 2.5),
        ("trace", "no/such/directory/trace.json"),
        ("trace", "."),
        ("trace", True),
    ],
)
def test_bad_value_is_named_with_what_is_allowed(name, value, monkeypatch):
    with pytest.raises(ValueError) as caught:
        resolve({name: value})
    assert str(caught.value) == f"{name} must be {RULES[name].allowed}, not {value!r}"
    if isinstance(value, str):
        monkeypatch.setenv(variable_of(name), value)
        with pytest.raises(ValueError, match=f"^{variable_of(name)} must be"):
            resolve({})


def test_unknown_setting_lists_the_known():
    with pytest.raises(TypeError, match=r"unknown setting 'time_out'.* timeout,"):
        rm.launch(print, 2, time_out=3)


def test_keyword_beats_variable_even_when_it_is_none(monkeypatch):
    monkeypatch.setenv("RANKMESH_TIMEOUT", "5")
    assert resolve({"timeout": 7}).timeout == 7
    assert resolve({"timeout": None}).timeout is None
    assert rm.launch(lambda comm: resolve({}).timeout, 1, timeout=None) == [None]


def test_trace_path_survives_a_change_of_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert resolve({"trace": "t.json"}).trace == os.path.realpath(tmp_path / "t.json")


def test_flag_beats_variable_and_init_beats_flag(tmp_path):
    source = """
        used = rm.init(streams=2)._engine.settings
        print(used.timeout, used.streams, used.zero_copy, used.pool_bytes, used.check)
    """
    flags = ["--timeout=9s", "--streams", "7", "--no-zero-copy", "--pool-bytes", "1MiB"]
    env = {"RANKMESH_TIMEOUT": 1, "RANKMESH_CHECK": "off"}
    assert jobs.run(tmp_path, 1, source, *flags, env=env).lines == ["9.0 2 False 1048576 False"]


@pytest.mark.needs("torch")
def test_engine_that_is_not_there():
    with pytest.raises(rm.UnsupportedError, match=r"'nccl'.*'shm'"):
        rm.launch(print, 2, engine="nccl")
