"""Collectives on buffers."""
