"""The MPI engine, on mpi4py."""
