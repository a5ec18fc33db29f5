"""The utilities of mpi4py that have a counterpart."""
