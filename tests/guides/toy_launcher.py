"""Stands in for `paxml-moe`: runs the same command line, with the toy's overrides after it."""

import json
import os
import sys

from paxml_moe.launcher import flags, main
from paxml_moe.launcher.modes import MODES

if __name__ == '__main__':
  given = flags.parse(sys.argv[1:])
  if MODES[mode := given.mode or 'train'].configures and mode not in ('sweep', 'selfcheck'):
    sys.argv += json.loads(os.environ['TOY_OVERRIDES'])
  sys.argv += ['--noenable_summary_writer', f'--json={os.environ["TOY_RESULT"]}']
  main.run_and_exit()
