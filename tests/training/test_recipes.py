"""The programs in examples/recipes give Gloo's losses.

Their frameworks are installed under build/recipes, in an environment that borrows this one's
packages, so that their requirements change nothing here.
"""

import json
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import jobs
import pytest

CHECKOUT = Path(__file__).parents[2]
FRAMEWORKS = ["transformers>=5,<6", "accelerate>=1,<2", "lightning>=2,<3"]

pytestmark = [pytest.mark.exhaustive, pytest.mark.timeout(900)]


@pytest.fixture(scope="module")
def python():
    jobs.require("torch")
    borrowed = Path(sysconfig.get_path("purelib"))
    directory = CHECKOUT / "build/recipes" / Path(sys.prefix).name
    if not directory.exists():
        subprocess.run([sys.executable, "-m", "venv", directory], check=True)
    (packages,) = directory.glob("lib/python*/site-packages")
    (packages / "borrowed.pth").write_text(f"import site; site.addsitedir({str(borrowed)!r})\n")
    python = directory / "bin/python"
    subprocess.run([python, "-m", "pip", "install", "--quiet", *FRAMEWORKS], check=True)
    return python


def losses_of(python, recipe, backend, directory):
    jobs.require_namespaces("--net")
    script = CHECKOUT / f"examples/recipes/with_{recipe}.py"
    command = [python, jobs.LOOPBACK, python, "-m", "rankmesh", "run", "-n", 2, script, backend]
    with jobs.Started(command, directory, {"GLOO_SOCKET_IFNAME": "lo"}) as job:
        assert job.wait(300) == 0, job.so_far().err
        (losses,) = re.findall(rf"2 ranks on {backend}, losses (.*)", job.so_far().out)
    return json.loads(losses)


@pytest.mark.parametrize("recipe", ["trainer", "accelerate", "lightning"])
def test_a_recipe_gives_gloos_losses(python, recipe, tmp_path):
    expected = losses_of(python, recipe, "gloo", tmp_path)
    assert len(expected) == 8 and expected[-1] < 0.9 * expected[0]
    assert losses_of(python, recipe, "rankmesh", tmp_path) == expected
