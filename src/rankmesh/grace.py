"""The grace period. It is not in `settings`, whose import would delay the start of the ranks."""

# How long the other ranks get to handle a failure, before they are stopped.
GRACE_SECONDS = 3.0
