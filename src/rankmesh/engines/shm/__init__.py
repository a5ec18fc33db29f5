"""The shared-memory engine. docs/architecture.md describes its protocol."""
