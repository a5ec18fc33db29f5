"""A rank's side of `RankPool`: pooled_rank.py DIRECTORY HOSTS"""

import faulthandler
import fcntl
import os
import signal
import socket
import sys
import traceback
from multiprocessing.connection import Client
from pathlib import Path

from rankmesh.bootstrap import detection, worker

FAILED = b"!"  # No pickle starts with this.
SHOW_STACKS = signal.SIGUSR2


def die_with(connection):
    """Has the kernel kill this process when the other end closes, whatever it is doing then."""
    fcntl.fcntl(connection, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(connection, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(connection, fcntl.F_SETFL, os.O_ASYNC)
    connection.detach()


def main(directory, hosts):
    rank = detection.find_launch().rank
    if len(set(hosts)) > 1:
        socket.gethostname = lambda: f"host-{hosts[rank]}"
    liveness = socket.socket(socket.AF_UNIX)
    liveness.connect(str(directory / "liveness"))
    die_with(liveness)
    faulthandler.enable()
    faulthandler.register(SHOW_STACKS, os.open(directory / f"{rank}", os.O_WRONLY | os.O_CREAT))
    pool = Client(str(directory / "calls"))
    pool.send((rank, os.getpid()))
    try:
        worker.serve(os.dup(pool.fileno()))
    except BaseException:
        pool.send_bytes(FAILED + traceback.format_exc().encode())
        # Exiting could make the launcher end the job before the other ranks have reported.
        while True:
            signal.pause()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
