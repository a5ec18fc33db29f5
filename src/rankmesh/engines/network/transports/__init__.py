"""What the network engine needs of a library, and MPI and Gloo in that shape."""
