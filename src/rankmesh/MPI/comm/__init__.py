"""The classes of communicator, and the ways to make one."""
