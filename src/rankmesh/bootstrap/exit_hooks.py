"""How `main`, which starts before any job is joined, later tells the jobs of the program's end."""

from collections.abc import Callable

from rankmesh._native import Segment
from rankmesh.engines.shm import notes


class Hooks:
    """Set once the program joins a job, whose modules are too heavy to import before."""

    def __init__(self, segment: Segment) -> None:
        self.segment = segment  # Then the job's own, which frees 72 MiB of address space.
        self.on_failure: Callable[[notes.Ending], None] = lambda ending: None
        self.on_exit: Callable[[], None] = lambda: None


installed: Hooks | None = None  # None unless `main` is in charge of this process.
