"""The manual's complete programs run, and its links lead somewhere."""

import doctest
import re
import sys
from pathlib import Path

import jobs
import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PROGRAMS = {
    f"{page.name}-{index}": block
    for page in PAGES
    for index, block in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
    if "rankmesh as rm" in block and not block.startswith(">>>")
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_program(tmp_path, name):
    script = jobs.write(tmp_path, PROGRAMS[name], prelude="")
    result = jobs.execute([sys.executable, script], tmp_path)
    assert (result.code, result.err) == (0, "")


def test_the_transcripts_on_layouts():
    text = (ROOT / "docs/layouts.md").read_text().replace("\n```", "\n\n```")
    outcome = doctest.DocTestRunner().run(doctest.DocTestParser().get_doctest(text, {}, "", "", 0))
    assert outcome.attempted > 0
    assert outcome.failed == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target in re.findall(r"\]\((?!https:)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists()
