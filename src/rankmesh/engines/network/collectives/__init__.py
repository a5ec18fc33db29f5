"""Collectives over a transport: checked first, and then handed to the library where possible."""
