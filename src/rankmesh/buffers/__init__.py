"""Any array in, the same kind out."""
