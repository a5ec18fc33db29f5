"""The engine named "nccl": NCCL for collectives on CUDA tensors, and a link for the rest."""
