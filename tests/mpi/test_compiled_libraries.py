"""The programs of docs/compiled-libraries.md, on conda-forge's MPI builds of h5py and petsc4py."""

import shutil
import sys
from pathlib import Path

import jobs
import pytest
from test_docs import ROOT, UNDER_MPIEXEC

import rankmesh
from rankmesh import _native

# The same Python, so that the native module that is built already can be loaded.
PYTHON = "{}.{}".format(*sys.version_info)
PREFIX = ROOT / f"build/compiled-libraries-{PYTHON}"
PACKAGES = [f"python={PYTHON}", "mpich", "mpi4py", "h5py=*=mpi_mpich*", "petsc4py"]
PACKAGES += ["numpy", "ml_dtypes", "cloudpickle"]
SECONDS_TO_INSTALL = 900

pytestmark = [pytest.mark.exhaustive, pytest.mark.timeout(SECONDS_TO_INSTALL + jobs.TIMEOUT)]


@pytest.fixture(scope="module")
def programs():
    """The environment's directory of programs."""
    if not (complete := PREFIX / "complete").exists():
        if not shutil.which("micromamba"):
            pytest.skip("needs micromamba")
        create = ["micromamba", "create", "--yes", "--prefix", PREFIX, "--override-channels"]
        with jobs.Started([*create, "--channel", "conda-forge", *PACKAGES], ROOT) as installing:
            assert installing.wait(SECONDS_TO_INSTALL) == 0, installing.so_far().err
        complete.touch()
    return PREFIX / "bin"


def link_package(directory):
    """rankmesh alone, without this environment's mpi4py. An editable install has two parts."""
    (package := directory / "rankmesh").mkdir(parents=True)
    for path in {Path(_native.__file__), *Path(rankmesh.__file__).parent.iterdir()}:
        if not (package / path.name).exists():
            (package / path.name).symlink_to(path)


@pytest.mark.parametrize(
    ("ranks", "name", "code", "shown"), UNDER_MPIEXEC, ids=[each[1] for each in UNDER_MPIEXEC]
)
def test_program(programs, tmp_path, ranks, name, code, shown):
    (tmp_path / name).write_text(code)
    link_package(tmp_path / "path")
    mpiexec = [programs / "mpiexec", "-hosts", "127.0.0.1", "-launcher", "fork", "-n", ranks]
    command = [*mpiexec, programs / "python", name]
    result = jobs.on_loopback(tmp_path, "rankmesh", *command, env={"PYTHONPATH": tmp_path / "path"})
    assert (result.code, result.err, result.out) == (0, "", shown)
    assert shown
