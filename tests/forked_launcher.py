"""Runs a program whose ranks are forked: forked_launcher.py (SCRIPT | -m MODULE) [ARGS...]

It is forked from a server itself. A launcher can adopt only its own descendants, so it first forks
a second server for its ranks.
"""

import os
import runpy
import socket
import sys

import fork_server
from forking import forking_ranks

from rankmesh.bootstrap.commands import is_rank_command

listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
listener.bind(f".ranks-{os.getpid()}")  # In the test's own directory.
listener.listen()
address, (reader, writer) = listener.getsockname(), os.pipe()
if not os.fork():
    os.close(writer)
    os.dup2(reader, sys.stdin.fileno())
    fork_server.run(fork_server.become_requested(fork_server.serve(listener)))
    sys.exit()

del sys.argv[0]
sys.path[0] = os.getcwd()
with forking_ranks(lambda: address, is_rank_command):
    if sys.argv[0] == "-m":
        del sys.argv[0]
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(os.path.abspath(sys.argv[0]), run_name="__main__")
