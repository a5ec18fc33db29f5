"""Stands in for a Python that a fork server runs: forked_python.py ADDRESS SCRIPT [ARGS...]

The script gets this process's descriptors, variables and network, and each ends with the other.
"""

import marshal
import os
import socket
import sys


def request(address, arguments, environment, directory, descriptors, is_launcher):
    """`descriptors` maps each number in the new process to one of ours. Gives the connection."""
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    connection.connect(address)
    facts = os.getpid(), is_launcher, list(arguments), dict(environment), directory, [*descriptors]
    socket.send_fds(connection, [marshal.dumps(facts)], descriptors.values())
    return connection


if __name__ == "__main__":
    listed = os.listdir("/proc/self/fd")  # Its own descriptor is closed by now.
    inherited = {int(fd): int(fd) for fd in listed if os.path.lexists(f"/proc/self/fd/{fd}")}
    server = request(sys.argv[1], sys.argv[2:], os.environ, os.getcwd(), inherited, False)
    code = int(server.recv(16))
    sys.exit(code if code >= 0 else 128 - code)
