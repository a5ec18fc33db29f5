"""Matrix and tensor products."""

from rankmesh.array.products.matrices import dot, matmul

__all__ = ["dot", "matmul"]
