"""A rank's side of a job: finding it, joining it and leaving it."""
