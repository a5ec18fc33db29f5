"""Shared memory within each host, and a network transport between the hosts."""
