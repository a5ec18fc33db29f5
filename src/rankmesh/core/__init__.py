"""What stands behind every call of a communicator: argument rules, plans and requests."""
