"""Writes a job folder that every later release must resume.

  python -m tests.jobs.make_old_job tests/jobs/old_jobs/format_1

The folder given holds experiment.py, with a class Old, and its data. This adds job/, as a kill
after the first checkpoint would leave it, and expected.json. A new format gets a new folder: one
that has been released is never written again.
"""

import json
import os
import pathlib
import shutil
import sys

from paxml_moe.launcher import main

ARGUMENTS = [
  '--exp=experiment.py:Old',
  '--job_log_dir=job',
  '--cpu_devices=1',
  '--noenable_summary_writer',
]


def write():
  job = pathlib.Path('job')
  if job.exists():
    sys.exit(f'{job.absolute()} is already there.')
  if status := main.main(ARGUMENTS):
    sys.exit(status)
  first, *later = sorted(job.glob('checkpoints/*'))
  for checkpoint in later:
    shutil.rmtree(checkpoint)
  for mark in first.rglob('commit_success.txt'):
    mark.write_text('')  # Orbax puts the folder's absolute path there.
  (job / '.lock').unlink(missing_ok=True)

  lines = (job / 'metrics.jsonl').read_text().splitlines(keepends=True)
  (job / 'metrics.jsonl').write_text(''.join(lines[: int(first.name[-8:])]))
  names = ('step', 'loss', 'aux_loss', 'grad_norm', 'total_weights')
  expected = [{name: row[name] for name in names} for row in map(json.loads, lines)]
  pathlib.Path('expected.json').write_text(json.dumps(expected, indent=2) + '\n')


if __name__ == '__main__':
  os.chdir(sys.argv[1])
  write()
