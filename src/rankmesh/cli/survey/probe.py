"""Asking another process, since a broken library can crash or hang whoever loads it."""

import json
import signal
import subprocess
import sys
from typing import Any

TIMEOUT_SECONDS = 60.0


class ProbeError(Exception):
    """Why there was no answer, in one line."""


def python(source: str, *arguments: str) -> list[str]:
    """-P keeps files in the working directory from standing in for packages."""
    return [sys.executable, "-P", "-c", source, *arguments]


def output_of(command: list[str]) -> str:
    try:
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise ProbeError(f"no answer in {TIMEOUT_SECONDS:g} s") from None
    except OSError as error:
        raise ProbeError(error.strerror) from None
    if done.returncode < 0:
        raise ProbeError(
            f"killed by signal {-done.returncode}, {signal.strsignal(-done.returncode)}"
        )
    if done.returncode > 0:
        last_words = done.stderr.strip().rpartition("\n")[2]
        raise ProbeError(last_words or f"exited with code {done.returncode}")
    return done.stdout


_ANSWERING = """
import json, os, sys
channel = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)  # Whatever a library prints is no part of the answer.
scope = {}
try:
    exec(sys.argv[1], scope)
except Exception as error:
    first_line = str(error).strip().partition("\\n")[0]
    print(f"\\n{type(error).__name__}: {first_line}", file=sys.stderr, flush=True)
    os._exit(1)
print(json.dumps(scope["answer"]), file=channel, flush=True)
os._exit(0)
"""


def answer_of(source: str, *arguments: str) -> Any:
    """What `source` assigns to `answer` in a new interpreter. Its arguments are `sys.argv[2:]`."""
    # Start-up hooks, such as sitecustomize, may have printed before it.
    last_line = output_of(python(_ANSWERING, source, *arguments)).strip().rpartition("\n")[2]
    try:
        return json.loads(last_line)
    except ValueError:
        raise ProbeError("exited without an answer") from None
