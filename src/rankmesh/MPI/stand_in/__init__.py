"""`rankmesh run --mpi4py` puts this directory on the path of its job, ahead of any real mpi4py."""
