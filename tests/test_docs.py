"""Every Python block in the README and the manual runs, and what the pages point to exists.

A block that starts with `>>>` is a transcript, which goes on from the page's earlier ones. Any
other is a whole program. Its first line may be a comment with the command that runs it, `rankmesh
run` or `pytest`, which ends in the file's name. A `text` block right after a program is what it
prints, or the error that it must fail with. The programs for `mpiexec` need other libraries, and
mpi/test_compiled_libraries.py runs them.
"""

import doctest
import importlib
import re
import sys
from pathlib import Path

import jobs
import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```\n)?", re.DOTALL | re.MULTILINE)
COMMAND = re.compile(r"# ((?:rankmesh run|pytest) .*\.py)\n")
BLOCKS = [(page, *block) for page in PAGES for block in BLOCK.findall(page.read_text())]
TRANSCRIPTS = [(page, code) for page, code, _ in BLOCKS if code.startswith(">>>")]
MPIEXEC = re.compile(r"# mpiexec -n (\d+) python (\w+\.py)\n")
UNDER_MPIEXEC = [
    (*stated.groups(), code, shown) for _, code, shown in BLOCKS if (stated := MPIEXEC.match(code))
]
PROGRAMS = [
    pytest.param(
        code,
        shown,
        id=page.name,
        marks=[pytest.mark.exhaustive] * ("import torch" in code or "import jax" in code),
    )
    for page, code, shown in BLOCKS
    if not (code.startswith(">>>") or MPIEXEC.match(code))
]

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@each_page
def test_no_block_is_left_out(page):
    rest = BLOCK.sub("", page.read_text())
    assert set(re.findall(r"(?:```|~~~)(.*)", rest)) <= {"", "sh", "console"}
    assert not re.search(r"^\s*(>>> |import \w+( as \w+)?$|from \S+ import )", rest, re.MULTILINE)


@pytest.mark.parametrize(("code", "shown"), PROGRAMS)
def test_program(tmp_path, launching_python, code, shown):
    stated = COMMAND.match(code)
    arguments = ["-m", *stated[1].split()] if stated else ["program.py"]
    (tmp_path / arguments[-1]).write_text(code)
    fails = re.match(r"rankmesh\.\w+Error", shown)
    # A rank reads its directory and the adapter's flag when it imports rankmesh.
    python = [sys.executable] if fails or "--mpi4py" in code else launching_python
    result = jobs.execute([*python, *arguments], tmp_path)
    if fails:
        assert result.code == 1
        assert shown in result.err
    else:
        # A program that shows how to outlive a rank loses one, and the launcher says so.
        said = "rankmesh: rank .* replacing it .*\n" if "--on-failure replace" in code else ""
        assert result.code == 0 and re.fullmatch(said, result.err), result
        assert not shown or result.out == shown


@pytest.mark.parametrize("page", dict(TRANSCRIPTS), ids=lambda page: page.name)
def test_transcripts(page):
    text = "\n".join(code for home, code in TRANSCRIPTS if home == page)
    examples = doctest.DocTestParser().get_doctest(text, {}, page.name, None, 0)
    assert doctest.DocTestRunner().run(examples).failed == 0


@each_page
def test_links_files_and_make_targets_exist(page):
    text, makefile = page.read_text(), (ROOT / "Makefile").read_text()
    for target in re.findall(r"\]\((?!https:)([^)#]+)", text):
        assert (page.parent / target).exists()
    for path in re.findall(r"`(\w+/[\w/]+\.(?:py|cpp|hpp|txt))`", text):
        assert (ROOT / path).exists() or (ROOT / "src/rankmesh" / path).exists()
    for target in re.findall(r"`make\s+([\w-]+)", text):
        assert f"\n{target}:" in makefile


@pytest.mark.exhaustive
def test_the_reference_has_the_public_names_and_no_others(tmp_path):
    pytest.importorskip("mkdocstrings")
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path]
    result = jobs.execute(command, ROOT)
    assert result.code == 0, result.err
    html = "".join(page.read_text() for page in tmp_path.glob("reference/*.html"))
    shown = set(re.findall(r'<h\d id="(rankmesh\.[\w.]+)"', html))

    arrays = [f"rankmesh.array{each}" for each in ("", ".linalg", ".fft", ".random")]
    public = {
        f"{package}.{name}"
        for package in ("rankmesh", "rankmesh.gradients", *arrays)
        for name in importlib.import_module(package).__all__
    }
    assert not public - shown
    assert not [
        name for name in shown - public if "._" in name or name.rpartition(".")[0] in arrays
    ]
    assert shown >= {
        "rankmesh.Communicator.all_reduce",
        "rankmesh.Communicator.broadcast_object",
        "rankmesh.Communicator.recv",
        "rankmesh.CartesianCommunicator.neighbor_all_gather",
        "rankmesh.array.ShardedArray.sum",
        "rankmesh.torch.device_mesh",
    }
