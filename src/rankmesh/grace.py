"""Apart from `settings`, which the launcher has no need to import before it starts the ranks."""

# How long the other ranks get to handle a failure, before they are stopped.
GRACE_SECONDS = 3.0
