"""Requests, and what is left to do when a call ends."""
