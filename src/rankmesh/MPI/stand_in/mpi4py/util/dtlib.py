"""Between NumPy's dtypes and MPI's datatypes."""

from rankmesh.MPI.dtlib import from_numpy_dtype, to_numpy_dtype

__all__ = ["from_numpy_dtype", "to_numpy_dtype"]
