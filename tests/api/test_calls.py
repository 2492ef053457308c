"""How a call from Python reads its arguments, words its messages and shows its progress."""

import ast
import io
import logging
import pathlib
import re
import sys

import pytest

import paxml_moe
from paxml_moe.api import arguments, calls
from paxml_moe.launcher import flags


def test_no_message_of_the_package_names_a_flag_once_it_is_reworded():
  root, flagged = pathlib.Path(paxml_moe.__file__).parents[1], 0
  files = [*root.glob('paxml_moe/**/*.py'), *root.glob('experiments/**/*.py')]
  for file in (file for file in files if not re.search('launcher|sweep', str(file.parent))):
    for node in ast.walk(ast.parse(source)) if '--' in (source := file.read_text()) else ():
      if isinstance(node, ast.Raise):
        text = re.sub(r'\{[^{}]*\}', 'X', ast.unparse(node))
        flagged += '--' in text
        left = re.findall(r'--([a-z_]+)', calls.reworded(text))
        assert not [name for name in left if flags.is_known(name) or name == 'fdl'], text
  assert flagged > 20


@pytest.mark.parametrize(
  ('message', 'reworded'),
  [
    (
      'Give a new --job_log_dir and --fdl.INIT_FROM=/a/b.',
      "Give a new job_log_dir and INIT_FROM='/a/b'.",
    ),
    (
      'Add --fdl.ICI_MESH_SHAPE="{\'data\': 2}", or --mini.',
      "Add ICI_MESH_SHAPE={'data': 2}, or mini=True.",
    ),
    ('Merge them with --mode=export.', 'Merge them with export().'),
    (
      'Cannot read models--mini--b/--exp: --verbose',
      'Cannot read models--mini--b/--exp: --verbose',
    ),
  ],
)
def test_flags_become_arguments_and_other_text_stays(message, reworded):
  assert calls.reworded(message) == reworded


@pytest.mark.parametrize(
  ('strings', 'are_paths'),
  [
    (['a.jsonl', 'my data/b.jsonl'], True),
    (['trian', 'tset'], True),
    (['my data/*', 'gs://bucket/x'], True),
    (['Hello there.', 'See a/b', 'Bye now'], False),
    (['你好世界', '再见'], False),
    (['one\ntwo.txt'], False),
  ],
)
def test_strings_are_texts_unless_they_could_be_paths(strings, are_paths):
  assert arguments.is_in_memory(strings) != are_paths


def test_a_notebook_gets_one_line_of_progress_and_keeps_its_logging(monkeypatch):
  stream = type('OutStream', (io.StringIO,), {'__module__': 'ipykernel.iostream'})()
  monkeypatch.setattr(sys, 'stdout', stream)
  log = logging.getLogger('paxml_moe')
  before = log.handlers, log.level, log.propagate
  with calls.from_python(verbose=True):
    for step in range(1, 1000):
      log.info('step %d | going', step, extra={'progress': step / 1000})
    print('done')
  assert (log.handlers, log.level, log.propagate) == before and sys.stdout is stream
  shown = stream.getvalue()
  assert shown.startswith('step 1 |          | going') and shown.endswith(' \rdone\n')
  assert shown.count('\n') == 1 and shown.count('step') < 100 and '\x1b' not in shown
