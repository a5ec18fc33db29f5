"""Shared memory within each host, and a link between the hosts."""
