"""Pickling, and the collectives on objects."""
