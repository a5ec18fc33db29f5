"""Joining a job, and launching and watching its processes."""
