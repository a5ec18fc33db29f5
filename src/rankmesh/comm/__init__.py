"""Communicators, the rules for their calls, and meshes of them."""
