"""The settings, each of which is a keyword, an environment variable and a flag."""

import os
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, SupportsIndex

from rankmesh.grace import GRACE_SECONDS as GRACE_SECONDS

KIB, MIB, GIB = 2**10, 2**20, 2**30
ENGINES = ("shm", "mpi", "gloo", "nccl")
ALGORITHMS = ("one_shot", "shared_result", "two_shot", "pairwise", "staged", "single_copy")


class Settings(NamedTuple):
    engine: str | None = None
    timeout: float | None = None
    reproducible: bool = False
    check: bool = True
    detect_deadlock: bool = True
    zero_copy: bool = True
    unexpected_bytes: int = GIB
    pool_bytes: int = 512 * MIB
    chunk_bytes: int | None = None
    streams: int = 4
    max_message_bytes: int = 64 * GIB
    trace: str | None = None
    cores: int | None = None
    topology: str | None = None
    algorithm: str | None = None


class Rule(NamedTuple):
    parse: Callable[[Any], Any]
    allowed: str
    meaning: str


def _one_of(names: tuple[str, ...]) -> Callable[[Any], str]:
    return lambda value: names[names.index(value.strip().lower().replace("-", "_"))]


def _topology(value: Any) -> str:
    counts = [int(count) for count in value.lower().split("x")]
    if len(counts) != 3 or not all(1 <= count <= 4096 for count in counts):
        raise ValueError
    return "x".join(map(str, counts))


def _seconds(value: Any) -> float:
    if isinstance(value, str) and (match := re.fullmatch(r"(.*\d) *(ms|s|m|min|h)", value.strip())):
        value = float(match[1]) * {"ms": 1e-3, "s": 1, "h": 3600}.get(match[2], 60)
    if isinstance(value, bool) or not float(value) > 0:
        raise ValueError
    return float(value)


def _switch(value: Any) -> bool:
    words = ("0", "1", "false", "true", "no", "yes", "off", "on")
    return words.index(str(value).strip().lower()) % 2 == 1


def _whole(least: int, most: int) -> Callable[[Any], int]:
    def parse(value: Any) -> int:
        if isinstance(value, str):
            match = re.fullmatch(r"([\d._e]+) *(?:([kmgt])(i?b?)|b)?", value.strip().lower())
            if not match or not (match[2] or float(match[1]).is_integer()):
                raise ValueError
            base = 1000 if match[3] == "b" else 1024
            value = round(float(match[1]) * base ** " kmgt".index(match[2] or " "))
        elif isinstance(value, float) and value.is_integer():
            value = int(value)
        if isinstance(value, bool) or not isinstance(value, SupportsIndex):
            raise TypeError
        if not least <= int(value) <= most:
            raise ValueError
        return int(value)

    return parse


def _path(value: Any) -> str:
    path = os.path.abspath(os.path.expanduser(os.fsdecode(value)))
    if os.path.isdir(path) or not os.access(os.path.dirname(path), os.W_OK):
        raise ValueError
    return path


_SWITCH = "true or false"
_SIZE = "a size such as 4096, 64KiB or 2GiB"
RULES = {
    "engine": Rule(
        _one_of(ENGINES), f"one of {', '.join(ENGINES)}", "The engine that carries payloads."
    ),
    "timeout": Rule(_seconds, "a positive number of seconds", "Longest wait without progress."),
    "reproducible": Rule(_switch, _SWITCH, "Fold in rank order on every engine."),
    "check": Rule(_switch, _SWITCH, "Compare the ranks' calls. Shared memory always does."),
    "detect_deadlock": Rule(_switch, _SWITCH, "Raise when ranks wait for each other for good."),
    "zero_copy": Rule(_switch, _SWITCH, "Let peers read large arrays where they are."),
    "unexpected_bytes": Rule(_whole(0, 2**62), _SIZE, "Most held of messages not yet asked for."),
    "pool_bytes": Rule(_whole(0, 2**40), f"{_SIZE}, up to 1TiB", "Ceiling of a rank's pool."),
    "chunk_bytes": Rule(_whole(64, 64 * MIB), "a size from 64 to 64MiB", "Step of a pipeline."),
    "streams": Rule(_whole(1, 256), "a whole number from 1 to 256", "Most background threads."),
    "max_message_bytes": Rule(_whole(1, 2**62), f"{_SIZE}, above 0", "Largest array accepted."),
    "trace": Rule(_path, "a file in a writable directory", "File for a Perfetto timeline."),
    "cores": Rule(_whole(1, 2**16), "a whole number from 1 to 65536", "Cores to assume on a host."),
    "topology": Rule(
        _topology,
        "NUMA nodes, caches in each and cores in each of those, as in 2x8x8",
        "Shape of the host to assume.",
    ),
    "algorithm": Rule(
        _one_of(ALGORITHMS), f"one of {', '.join(ALGORITHMS)}", "Use it wherever it can run."
    ),
}


def variable_of(name: str) -> str:
    return f"RANKMESH_{name.upper()}"


def _parse(name: str, value: Any, origin: str) -> Any:
    if Settings._field_defaults[name] is None and str(value).strip().lower() == "none":
        return None
    try:
        return RULES[name].parse(value)
    except (TypeError, ValueError, AttributeError, OverflowError):
        raise ValueError(f"{origin} must be {RULES[name].allowed}, not {value!r}") from None


def resolve(given: Mapping[str, Any]) -> Settings:
    """Takes each setting from `given`, else from the environment, else its default."""
    if unknown := given.keys() - RULES.keys():
        raise TypeError(f"unknown setting {min(unknown)!r}; the settings are {', '.join(RULES)}")
    values = {}
    for name in RULES:
        if name in given:
            values[name] = _parse(name, given[name], name)
        elif text := os.environ.get(variable_of(name)):
            values[name] = _parse(name, text, variable_of(name))
    return Settings(**values)


def as_environment(given: Mapping[str, Any]) -> dict[str, str]:
    """The variables that hand the given settings to another process."""
    settings = resolve(given)._asdict()
    return {
        variable_of(name): "" if settings[name] is None else str(settings[name]) for name in given
    }
