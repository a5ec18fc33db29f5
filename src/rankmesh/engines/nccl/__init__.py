"""The engine named "nccl": NCCL for collectives on CUDA tensors, and a transport for the rest."""
