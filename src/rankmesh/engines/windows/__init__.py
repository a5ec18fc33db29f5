"""Windows as bytes: in the shared file on one host, and on MPI's own windows across hosts."""
