"""What generated programs give on a real MPI, for the adapter to be compared with."""

import jobs


def record_on_mpich(programs, count, directory):
    """Runs the module `programs`, whose ranks each leave a file in the directory."""
    arguments = "-m", "mpi4py", programs.__file__, directory, count
    result = jobs.mpiexec(directory, programs.RANKS, *arguments)
    assert result.code == 0, result.err
    return directory
