"""A communicator's plain calls on arrays that JAX is tracing. Importing it does not import JAX."""
