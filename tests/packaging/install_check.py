"""Installs the last commit as a user would, and runs installed.py on each result.

Each interpreter gets three empty environments: for the wheel, the source distribution and a git
URL. The first gets a fourth, with the oldest dependencies that pyproject.toml allows.
Started by root, it works as `nobody` with each interpreter that this user can run.
"""

import argparse
import os
import pwd
import shutil
import subprocess
import sys
import tempfile
import tomllib
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
TIMEOUT = 1800


class User:
    """Runs commands in a home of their own."""

    def __init__(self, home, uid, gid):
        home.mkdir()
        self.home, self.uid = home, uid
        self._options = {"cwd": home, "timeout": TIMEOUT, "stdin": subprocess.DEVNULL}
        variables = {k: v for k, v in os.environ.items() if not k.startswith(("PYTHON", "RANK"))}
        if uid != os.geteuid():
            os.chown(home, uid, gid)
            self._options |= {"user": uid, "group": gid, "extra_groups": []}
            variables |= {"HOME": str(home), "PATH": "/usr/local/bin:/usr/bin:/bin"}
        self._options["env"] = variables

    def __str__(self):
        return pwd.getpwuid(self.uid).pw_name

    def attempt(self, *command):
        return subprocess.run(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **self._options
        )

    def run(self, *command):
        done = self.attempt(*command)
        if done.returncode:
            sys.exit(f"{done.stdout}\nFailed as {self}: {' '.join(map(str, command))}")
        return done.stdout

    def can_run(self, python):
        try:
            return self.attempt(python, "-c", "import venv").returncode == 0
        except PermissionError:
            return False

    def environment(self, python, *requirements):
        """The interpreter of a new environment that holds these."""
        directory = Path(self.run("mktemp", "--directory", f"--tmpdir={self.home}").strip())
        self.run(python, "-m", "venv", directory)
        self.run(directory / "bin/python", "-m", "pip", "install", *requirements)
        return directory / "bin/python"


def check_contents(wheel, clone):
    """It holds what git tracks of the package, the native module, and nothing else."""
    package = clone / "src"
    tracked = {str(path.relative_to(package)) for path in package.rglob("*") if path.is_file()}
    with zipfile.ZipFile(wheel) as archive:
        held = {name for name in archive.namelist() if not name.endswith("/")}
    held -= {name for name in held if ".dist-info/" in name}
    native = {name for name in held if name.startswith("rankmesh/_native.cpython-")}
    if len(native) != 1 or held - native != tracked:
        sys.exit(f"{wheel.name} differs from the sources in {sorted(held ^ tracked)}")


def build(user, python, clone):
    """The source distribution, and the wheel that is made from it."""
    tools = user.environment(python, "build", "twine")
    directory = tools.parents[1] / "dist"
    setting = "-Ccmake.define.RANKMESH_WERROR=ON"
    user.run(tools, "-m", "build", setting, f"--outdir={directory}", clone)
    [sdist], [wheel] = directory.glob("*.tar.gz"), directory.glob("*.whl")
    user.run(tools, "-m", "twine", "check", "--strict", sdist, wheel)
    check_contents(wheel, clone)
    return sdist, wheel


def oldest_dependencies(clone):
    project = tomllib.loads((clone / "pyproject.toml").read_text())["project"]
    return [each.replace(">=", "==") for each in project["dependencies"]]


def check(user, python, with_oldest):
    clone = user.home / "clone"
    version = user.run(python, "--version").strip()
    sdist, wheel = build(user, python, clone)
    ways = {"wheel": [wheel], "sdist": [sdist], "git URL": [f"git+{clone.as_uri()}"]}
    if with_oldest:
        ways["wheel, oldest dependencies"] = [wheel, *oldest_dependencies(clone)]
    for way, requirements in ways.items():
        user.run(user.environment(python, *requirements), clone / "tests/packaging/installed.py")
        print(f"ok  {version} as {user}: {way}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "interpreters",
        nargs="*",
        default=["python3.11", "python3.12", "python3.13"],
        help="names on PATH, or paths; the oldest first",
    )
    names = parser.parse_args().interpreters
    if missing := [name for name in names if not shutil.which(name)]:
        parser.error(f"cannot find {', '.join(missing)}; name the interpreters to use")
    pythons = [os.path.abspath(shutil.which(name)) for name in names]

    with tempfile.TemporaryDirectory(prefix="rankmesh-install-") as name:
        directory = Path(name)
        directory.chmod(0o755)
        users = [User(directory / "own", os.geteuid(), os.getegid())]
        if os.geteuid() == 0:
            nobody = pwd.getpwnam("nobody")
            users.insert(0, User(directory / "nobody", nobody.pw_uid, nobody.pw_gid))
        # Git refuses to read another user's repository, and a bundle belongs to no one.
        bundle = directory / "commit.bundle"
        users[-1].run("git", "-C", CHECKOUT, "bundle", "create", bundle, "HEAD")
        bundle.chmod(0o644)
        for user in users:
            user.run("git", "clone", bundle, "clone")
        chosen = [next((u for u in users if u.can_run(each)), users[-1]) for each in pythons]
        if not any(user.uid for user in chosen):
            sys.exit("Only root can run these interpreters: name one that `nobody` can run too.")
        with ThreadPoolExecutor() as pool:  # Most of a build is one compiler at work.
            list(pool.map(check, chosen, pythons, [each == pythons[0] for each in pythons]))


if __name__ == "__main__":
    main()
