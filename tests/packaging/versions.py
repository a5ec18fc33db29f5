"""Runs tests on the oldest and on the newest releases of what rankmesh depends on.

Each environment is kept under build/versions, and holds an editable build of the checkout.
Any other arguments go to pytest, in place of the environment's own selection of tests.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path
from typing import NamedTuple

CHECKOUT = Path(__file__).resolve().parents[2]
PYPROJECT = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())
PROJECT = PYPROJECT["project"]
EXTRAS = PROJECT["optional-dependencies"]
PYTHONS = [
    each.rpartition(" ")[2]
    for each in PROJECT["classifiers"]
    if each.startswith("Programming Language :: Python :: 3.")
]

CORE = PYPROJECT["build-system"]["requires"] + PROJECT["dependencies"] + EXTRAS["mpi"]
TENSORS = [*EXTRAS["torch"], "jax>=0.7.0"]  # Some tests of tensors also use JAX.
TOOLS = ["cmake", "ninja", "mpich", "pytest>=9,<10", "pytest-timeout", "expecttest"]
CORE_TESTS = [
    "tests/buffers",
    "tests/comm/test_against_mpi.py",
    "tests/comm/test_collectives.py",
    "tests/comm/test_messages.py",
    "tests/comm/test_requests.py",
    "tests/array/test_interface.py",
    "tests/runtime/test_launch.py",
]
TORCH_TESTS = [
    "tests/training",
    "tests/gpu",
    "tests/comm/test_kinds.py",
    "tests/comm/test_other_libraries.py",
    "tests/comm/test_plans.py",
    "tests/gradients",
]
JAX_TESTS = [
    "tests/comm/test_jit.py",
    "tests/comm/test_jit_abi.py",
    "tests/comm/test_jit_order.py",
    "tests/comm/test_autograd_jax.py",
    "tests/runtime/test_jit_waits.py",
]
TORCHS_SUITE = "tests/training/shipped_suite.py"


class Environment(NamedTuple):
    python: str
    requirements: list[str]
    tests: list[str]
    runs_torchs_suite: bool = False


def lowest(requirements):
    return [each.replace(">=", "==") for each in requirements]


# PyPI's torch takes 5 GB, so only one environment holds the newest. Only there is rankmesh a c10d
# backend, so it also runs PyTorch's own tests.
ENVIRONMENTS = {
    "oldest": Environment(PYTHONS[0], lowest(CORE + TENSORS), CORE_TESTS + TORCH_TESTS + JAX_TESTS),
    "newest-torch": Environment(PYTHONS[0], CORE + TENSORS, TORCH_TESTS, True),
    # JAX's and NumPy's newest releases need a newer Python than our oldest.
    "newest-python": Environment(
        PYTHONS[-1], [*CORE, "jax"], [*CORE_TESTS, *JAX_TESTS, "tests/array"]
    ),
}


def prepare(name):
    """Gives the directory of its programs."""
    environment, directory = ENVIRONMENTS[name], CHECKOUT / "build/versions" / name
    python = directory / "bin/python"
    if not python.exists():
        if not (base := shutil.which(f"python{environment.python}")):
            sys.exit(f"{name} needs python{environment.python} on PATH")
        subprocess.run([base, "-m", "venv", directory], check=True)
    install = [python, "-m", "pip", "install", "--quiet", "--no-compile"]
    subprocess.run([*install, "--upgrade", *environment.requirements, *TOOLS], check=True)
    build = ["--no-deps", "--no-build-isolation", f"-Cbuild-dir={directory / 'cmake'}"]
    subprocess.run([*install, *build, "--editable", CHECKOUT], check=True, env=inside(directory))
    return directory


def inside(directory):
    return os.environ | {"PATH": f"{directory / 'bin'}{os.pathsep}{os.environ['PATH']}"}


def describe(directory):
    found = directory.glob("lib/python*/site-packages/*.dist-info")
    names = [each.stem for each in found if each.name.startswith(("torch-", "numpy-", "mpi4py-"))]
    return ", ".join([next(directory.glob("lib/python*")).name, *sorted(names)])


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--only", action="append", choices=ENVIRONMENTS, help="may be repeated")
    options, for_pytest = parser.parse_known_args()
    outcomes = {}
    for name in options.only or ENVIRONMENTS:
        directory = prepare(name)
        environment, python = ENVIRONMENTS[name], directory / "bin/python"
        commands = [[python, "-m", "pytest", *(for_pytest or environment.tests)]]
        if environment.runs_torchs_suite and not for_pytest:
            commands += [[python, "benchmarks/loopback.py", python, TORCHS_SUITE]]
        done = [subprocess.run(each, cwd=CHECKOUT, env=inside(directory)) for each in commands]
        outcomes[f"{name}: {describe(directory)}"] = not any(each.returncode for each in done)
    for name, has_passed in outcomes.items():
        print("ok    " if has_passed else "FAILED", name)
    sys.exit(not all(outcomes.values()))


if __name__ == "__main__":
    main()
