"""What libraries use of mpi4py's runner."""


def set_abort_status(status: object) -> None:
    """The launcher ends the job whenever a rank fails, so nothing needs to be arranged."""
