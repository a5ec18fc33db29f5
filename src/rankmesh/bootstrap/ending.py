"""Telling a job how this process ends. Every rank's start imports this, so it needs no NumPy."""

import os
import signal
import sys
import traceback

from rankmesh import errors
from rankmesh.diagnostics.wording import name_error, name_site
from rankmesh.engines.shm.notes import Ending

_PACKAGE = os.path.dirname(errors.__file__) + os.sep
_MOST_CAUSE = 1000


def _is_ours(filename: str) -> bool:
    return filename.startswith((_PACKAGE, "<frozen runpy>"))


def format_error(error: BaseException) -> str:
    """Its traceback, without the frames that start the rank or that raise rankmesh's errors."""
    report = traceback.TracebackException.from_exception(error)
    while report.stack and (_is_ours(name := report.stack[0].filename) or name == "<string>"):
        del report.stack[0]
    while report.stack and _is_ours(report.stack[-1].filename) and _is_deliberate(error):
        del report.stack[-1]
    return "".join(report.format())


def _site_of(error: BaseException) -> str:
    """The innermost line of the program's own, or else of a library's."""
    sites = [(frame.f_code.co_filename, n) for frame, n in traceback.walk_tb(error.__traceback__)]
    outside = [site for site in sites if not _is_ours(site[0]) and site[0] != "<string>"]
    own = [site for site in outside if not site[0].startswith((sys.prefix, sys.base_prefix))]
    return name_site(*(own or outside or [("", 0)])[-1])


def _is_deliberate(error: BaseException) -> bool:
    return isinstance(error, errors.Error | KeyboardInterrupt)


def is_success(error: BaseException) -> bool:
    return isinstance(error, SystemExit) and error.code in (None, 0)


def ending_for(error: BaseException) -> Ending:
    if isinstance(error, SystemExit):
        if isinstance(error.code, int):
            return {"cause": f"exited with code {error.code}", "code": error.code % 256 or 1}
        return {"cause": f"exited with code 1: {error.code}", "code": 1}
    follows = isinstance(error, errors.PeerError) or getattr(error, "_follows_refusal", False)
    return {
        "cause": "raised " + name_error(error).partition("\n")[0][:_MOST_CAUSE],
        "code": 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1,
        "traceback": format_error(error),
        "site": _site_of(error),
        "secondary": follows,
    }


def is_interactive() -> bool:
    """At a prompt, an uncaught exception does not end the process."""
    return hasattr(sys, "ps1") or bool(sys.flags.inspect)
