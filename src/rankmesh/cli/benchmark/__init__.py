"""The parts of `rankmesh bench`, which the comparison with other libraries shares."""
