"""From a program's buffer specification to the memory that it names."""
