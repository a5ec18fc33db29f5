"""How a launcher tells a process which slot of which job is its own."""

import os

VARIABLE = "RANKMESH_LAUNCH_INFO"


class LaunchInfo:
    def __init__(
        self, launcher: int, fd: int, inode: int, slot: int, first_slot: int, size: int, rank: int
    ) -> None:
        self.launcher = launcher  # Its process id.
        self.fd = fd
        self.inode = inode
        self.slot = slot
        self.first_slot = first_slot  # Of its world.
        self.size = size
        self.rank = rank  # In its world.

    @property
    def is_replacement(self) -> bool:
        return self.slot != self.first_slot + self.rank

    def __str__(self) -> str:
        return ",".join(map(str, vars(self).values()))

    def open(self) -> int:
        """A new descriptor of the job's shared file."""
        try:
            if os.fstat(self.fd).st_ino == self.inode:
                os.set_inheritable(self.fd, False)
                return os.dup(self.fd)
        except OSError:
            pass
        # A wrapper between the launcher and this process has closed what it inherited.
        fd = os.open(f"/proc/{self.launcher}/fd/{self.fd}", os.O_RDWR)
        if os.fstat(fd).st_ino != self.inode:
            os.close(fd)
            raise FileNotFoundError("the launcher is gone")
        return fd


def read_launch_info() -> LaunchInfo | None:
    text = os.environ.get(VARIABLE)
    return LaunchInfo(*map(int, text.split(","))) if text else None
