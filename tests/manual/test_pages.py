"""Runs every block of the README and the reference. test_guides.py does so for the guides."""

import pathlib
import re

import pytest

from paxml_moe.errors import UserError
from tests.manual import pages

SLOW = {
  *('README', 'architecture', 'clusters', 'components', 'data', 'experiments', 'families'),
  *('huggingface', 'jobs', 'kernels', 'migrating', 'monitoring', 'objectives', 'parallelism'),
  *('experts', 'python', 'scaling'),
}
LAUNCH = 'python main.py --exp=Quickstart --mode=describe'


@pytest.mark.parametrize(
  'name',
  [
    pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW))
    for name in pages.PAGES
    if name not in pages.GUIDES
  ],
)
def test_the_page_runs(follow, name):
  follow(name).finish()


@pytest.mark.parametrize('name', pages.PAGES)
def test_the_pages_flags_and_knobs_exist(follow, name):
  reader = follow(name)
  for step in reader.steps:
    reader.check(step)


@pytest.mark.slow
@pytest.mark.parametrize('name', pages.PAGES)
def test_the_tests_and_benchmarks_that_the_prose_names_exist(follow, name):
  reader, prose = follow(name), pages.PAGES[name].read_text()
  for command in re.findall(r'`(?:python \S+\.py )?((?:make|pytest|python -m)\s[^`]+)`', prose):
    reader.check(pages.Step('bash', command.replace('\n', ' ')))


@pytest.mark.parametrize('page', pages.PAGES.values(), ids=pages.PAGES)
def test_links_lead_somewhere(page):
  for target, anchor in re.findall(r'\]\((?!https?:)([^)#]*)#?([^)]*)', page.read_text()):
    assert (file := page.parent / (target or page.name)).exists(), target
    if anchor:
      headings = re.findall(r'^#+ (.*)', file.read_text().lower(), re.MULTILINE)
      assert anchor in {re.sub(r'[^\w -]', '', text).replace(' ', '-') for text in headings}


@pytest.mark.parametrize(
  'page, complaint',
  [
    ('```bash\nfalse\ntrue\n```', 'false'),
    ('```bash\npaxml-moe --exp=Missing &\nwait\n```', 'No experiment is called'),
    ('```bash\npaxml-moe --mode=list\n```\n```text\nError: …\n```', 'Quickstart'),
    ('```bash\necho yes\n```\n\n```text\nno\n```', 'is not in'),
    ('1. Then:\n   ```python\n   assert 0, "it ran"\n   ```', 'it ran'),
    (f'```\n{LAUNCH}\n```', 'No test would run'),
    (f'```text\n{LAUNCH}\n```', 'No test would run'),
    ('<!-- needs: time -->\n```bash\ntrue\n```', 'Unknown need'),
    (f'<!-- needs: cluster -->\n```bash\n{LAUNCH} \\\n  --fdl.NUM_EXPERT=2\n```', 'NUM_EXPERTS'),
    (f"<!-- needs: cluster -->\n```bash\ngcloud --command='\n{LAUNCH} --minni'\n```", '--minni'),
    ('<!-- needs: download -->\n```bash\nmake no-such-target\n```', 'no-such-target'),
  ],
)
def test_a_faulty_page_fails(follow, page, complaint):
  with pytest.raises((AssertionError, UserError), match=complaint):
    follow(pages.parse(page)).finish()


def test_only_a_block_with_a_need_is_left_out(follow):
  page = '<!-- needs: download -->\n```bash\ntouch first\n```\n```bash\ntouch second\n```'
  follow(pages.parse(page)).finish()
  assert not pathlib.Path('first').exists() and pathlib.Path('second').exists()
