"""The utilities of mpi4py."""
