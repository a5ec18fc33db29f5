"""Any array in, the same kind out."""

from rankmesh import _native

_native.import_numpy()
