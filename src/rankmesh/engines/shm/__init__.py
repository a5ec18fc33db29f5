"""The shared-memory engine. docs/shared-memory.md describes its protocol."""
