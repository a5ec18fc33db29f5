"""Communicators, their requests, and meshes of them."""
