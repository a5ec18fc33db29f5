"""The launcher's side of a job: starting processes, passing on their output, and ending them."""
