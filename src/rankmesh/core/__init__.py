"""What stands behind every call of a communicator: checks of arguments, plans and requests."""
