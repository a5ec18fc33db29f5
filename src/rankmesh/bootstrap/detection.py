"""How a process learns that it is one of several.

A launcher leaves a *sign* in the environment. Signs are inherited, so there may be several, and
that of the nearest launcher counts. Where it gives no size, MPI is asked. A program that has
started MPI or torch.distributed itself is believed too, whatever launched it.
"""

import os
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from rankmesh import errors
from rankmesh.bootstrap import ancestry
from rankmesh.bootstrap.launch_info import VARIABLE, read_launch_info
from rankmesh.bootstrap.torch_variables import RUN_ID, RUN_ID_PREFIX

OWN, TORCHRUN, TORCH_GROUP, MPI_WORLD = "rankmesh", "torchrun", "torch.distributed", "mpi4py"


class Launch(NamedTuple):
    launcher: str
    rank: int
    size: int | None  # None if only MPI can tell.
    least: int = 1  # A lower bound on the size.
    variables: tuple[str, ...] = ()  # The names of those that say so.

    @property
    def is_torchs(self) -> bool:
        return self.launcher in (TORCHRUN, TORCH_GROUP)


class _Convention(NamedTuple):
    launcher: str
    rank: str
    size: str = ""
    local_size: str = ""
    others: tuple[
        str, ...
    ] = ()  # These tell one launch from another, and are a sign by themselves.


# Every MPI library finds its launcher through PMI or PMIx, so their variables also reveal launchers
# that are not named here. Of signs that are equally near, the earlier is the likelier to be inner.
_CONVENTIONS = [
    _Convention("mpiexec", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    _Convention("mpiexec", "PMI_RANK", "PMI_SIZE", others=("PMI_FD",)),
    _Convention("mpirun_rsh", "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
    _Convention("mpirun_rsh", "MPIRUN_RANK", "MPIRUN_NPROCS"),
    _Convention("jsrun", "JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE"),
    _Convention("mpiexec", "PMI_ID", local_size="MPI_LOCALNRANKS", others=("PMI_PORT",)),
    _Convention("a PMIx launcher", "PMIX_RANK", others=("PMIX_NAMESPACE",)),
    _Convention("Cray PALS", "PALS_RANKID", local_size="PALS_LOCAL_SIZE", others=("PALS_APID",)),
    _Convention("aprun", "ALPS_APP_PE"),
    _Convention("flux", "FLUX_TASK_RANK", "FLUX_JOB_SIZE"),
    # Not SLURM_NTASKS, which a batch script has even though it is a single process.
    _Convention("srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
]
_TORCH = _Convention(TORCHRUN, "RANK", "WORLD_SIZE", others=(RUN_ID,))


class Sign(NamedTuple):
    convention: _Convention
    values: dict[str, str]

    def __str__(self) -> str:
        return " ".join(f"{name}={value}" for name, value in self.values.items())

    @property
    def rank(self) -> str:
        return self.values.get(self.convention.rank, "0").strip()

    @property
    def size(self) -> str:
        return self.values.get(self.convention.size, "").strip()

    @property
    def is_torchs(self) -> bool:
        return self.convention is _TORCH

    @property
    def is_by_hand(self) -> bool:
        """Torch's variables with no torchrun behind them."""
        return self.is_torchs and self.values.get(RUN_ID, RUN_ID_PREFIX).startswith(RUN_ID_PREFIX)

    @property
    def distance(self) -> int:
        return ancestry.generations(self.values)

    def read(self) -> Launch:
        rank, size, names = self.rank, self.size, self.convention
        if not (rank.isdigit() and (not size or (size.isdigit() and int(rank) < int(size)))):
            of = f" of {names.size}={size}" if size else ""
            raise ValueError(f"{names.rank}={rank} is not a rank{of}")
        least = int(size or max(int(rank) + 1, int(self.values.get(names.local_size, 1))))
        return Launch(names.launcher, int(rank), least if size else None, least, (*self.values,))


def read_signs() -> list[Sign]:
    signs = []
    for each in (_TORCH, *_CONVENTIONS):
        names = each.rank, each.size, each.local_size, *each.others
        sign = Sign(each, {n: os.environ[n] for n in names if os.environ.get(n, "").strip()})
        if each is _TORCH:
            is_present = each.rank in sign.values and bool(sign.size)
        elif each.launcher == "srun":  # A batch script is task 0, in no step.
            is_present = each.rank in sign.values and bool(sign.size or sign.rank != "0")
        else:
            is_present = bool(sign.values.keys() - {each.local_size})
        if is_present:
            signs.append(sign)
    return signs


def nearest(signs: Sequence[Sign]) -> list[Sign]:
    """Several, if one process has set them, or if those above cannot be read."""
    if len(signs) < 2:
        return list(signs)
    distances = [sign.distance for sign in signs]
    return [sign for sign, each in zip(signs, distances, strict=True) if each == min(distances)]


def _choose(signs: Sequence[Sign]) -> Sign:
    first, *others = nearest(signs)
    # srun with PMIx, say, leaves two signs for one launch, and only one has the size.
    alike = [sign for sign in others if sign.size and sign.rank == first.rank]
    has_address = os.environ.get("MASTER_ADDR") and os.environ.get("MASTER_PORT")
    if not first.size and alike:
        return alike[0]
    if first.is_by_hand and not has_address:  # Copied from the launcher's, for another library.
        copied = (s for s in signs[1:] if s.rank == first.rank and s.size in ("", first.size))
        return next(copied, first)
    return first


def check_agreement(signs: Sequence[Sign]) -> None:
    """A launcher overrides those around it. Mere variables, as an image may set, do not."""
    if len(signs) < 2:
        return
    near = nearest(signs)
    first = near[0]
    if RUN_ID in first.values:
        return
    if first.is_torchs and first.size == "1":
        rivals = [sign for sign in signs if sign.size != "1"]
    elif first.is_torchs:
        rivals = [s for s in near if s.rank != first.rank or s.size not in ("", first.size)]
        if len(rivals) < len(near) - 1:  # It is a copy of one of them.
            return
    elif first.size == "1":
        rivals = [sign for sign in near if sign.size not in ("", "1") or sign.rank != "0"]
    else:
        return
    if rivals := [sign for sign in rivals if sign.size != "1"]:
        raise errors.Error(
            f"the environment disagrees on which job this process belongs to: {first}, but "
            f"{rivals[0]} from {rivals[0].convention.launcher}. Unset those that do not apply"
        )


def torch_group() -> Any:
    """torch.distributed's default group, or None."""
    distributed = sys.modules.get("torch.distributed")
    is_up = distributed and distributed.is_available() and distributed.is_initialized()
    return distributed.group.WORLD if distributed and is_up else None


def mpi_world() -> Any:
    """COMM_WORLD of the real mpi4py while its MPI is running, or None."""
    mpi: Any = sys.modules.get("mpi4py.MPI")
    is_real = getattr(mpi, "__name__", "") == "mpi4py.MPI" and hasattr(mpi, "Is_finalized")
    return mpi.COMM_WORLD if is_real and mpi.Is_initialized() and not mpi.Is_finalized() else None


def _running_worlds() -> list[tuple[str, Any]]:
    worlds = (MPI_WORLD, mpi_world()), (TORCH_GROUP, torch_group())
    return [(library, world) for library, world in worlds if world is not None]


# What a forked process holds of its parent's libraries says nothing of itself.
_inherited: list[tuple[str, Any]] = []
os.register_at_fork(after_in_child=lambda: _inherited.extend(_running_worlds()))


def ask_libraries(*, inherited: bool = False) -> list[Launch]:
    """The worlds of several ranks that the program has started here, or else before a fork."""
    found = []
    for library, world in _running_worlds():
        if any(world is each for _, each in _inherited) == inherited:
            is_mpi = library == MPI_WORLD
            rank, size = (world.rank, world.size) if is_mpi else (world.rank(), world.size())
            found += [Launch(library, rank, size, size)] * (size > 1)
    return found


def is_multiprocessing_child() -> bool:
    """Also while a spawned one is still importing the main module."""
    module = sys.modules.get("multiprocessing")
    return bool(
        module and (module.parent_process() or hasattr(module.current_process(), "_inheriting"))
    )


def find_launch(signs: Sequence[Sign] | None = None) -> Launch | None:
    """`signs` are those that may be meant for this process: by default, all."""
    signs = read_signs() if signs is None else signs
    own = None
    if launch_info := read_launch_info():
        own = Launch(OWN, launch_info.rank, launch_info.size, launch_info.size)
        if os.getppid() == launch_info.launcher:
            return own
        # A rank has started this process: as a wrapper does, or through another launcher.
        distance = ancestry.generations({VARIABLE: os.environ[VARIABLE]})
        slot = str(own.rank), str(own.size)
        signs = [
            sign
            for sign in signs
            if sign.distance < distance and not (sign.is_by_hand and (sign.rank, sign.size) == slot)
        ]
    launch = _choose(signs).read() if signs else own
    for running in ask_libraries():
        if not launch or launch.size == 1:
            return running
        # The children of mp.spawn all inherit the sign of the one task that started them.
        is_nested = is_multiprocessing_child() or running.least > (launch.size or running.least)
        if running.is_torchs and is_nested:
            return running
    return launch


def way_out(launch: Launch) -> str:
    """For a process that has only inherited the signs of a launch."""
    if not launch.variables:
        return ""
    names = " ".join(name for sign in read_signs() for name in sign.values)
    return (
        f"\nIf this process is not meant to be a rank of that job, as in the shell of `srun --pty "
        f"bash`, start it with `rankmesh run -n 1`, or first run `unset {names}`"
    )


def is_typed_into_slurm_shell() -> bool:
    """The step's other tasks are then not running this program, and MPI would wait for them."""
    task = os.environ.get("SLURM_TASK_PID", "")
    if not (task.isdigit() and os.environ.get("SLURM_PTY_PORT")):
        return False
    is_own_step = any(sign.convention.launcher == "srun" for sign in nearest(read_signs()))
    return is_own_step and ancestry.is_interactive_shell(int(task))
