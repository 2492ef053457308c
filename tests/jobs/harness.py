"""Launches the tiny experiment, in this process or in a real one, and reads its job folder."""

import contextlib
import io
import json
import os
import pathlib
import random
import signal
import subprocess
import sys
import time
from typing import NamedTuple

import numpy as np
import orbax.checkpoint as ocp
import pytest

from paxml_moe.launcher import main

HERE = pathlib.Path(__file__).parent
ENDLESS = 10**6
PATIENCE_SECONDS = 600
_TIMINGS = (
  'step_seconds',
  'input_wait_seconds',
  'tokens_per_second_per_device',
  'tflops_per_second_per_device',
)


class Ended(NamedTuple):
  status: int
  out: str
  err: str


def arguments(folder, *flags, **knobs):
  """Later flags win, so `flags` may name another experiment or number of devices."""
  return [
    f'--exp={HERE / "tiny.py"}:Tiny',
    f'--job_log_dir={folder}',
    '--cpu_devices=1',
    '--noenable_summary_writer',
    *flags,
    *(f'--fdl.{name}={value}' for name, value in knobs.items()),
  ]


def launch(folder, *flags, status=0, **knobs):
  """Runs the launcher in this process, and checks its exit status."""
  out, err = io.StringIO(), io.StringIO()
  with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
    ended = Ended(main.main(arguments(folder, *flags, **knobs)), out.getvalue(), err.getvalue())
  assert ended.status == status, ended.out + ended.err
  return ended


class Process(subprocess.Popen):
  """`python main.py`, with its output in files."""

  def __init__(self, logs, arguments, prefix=(), **options):
    self._logs = [logs.with_suffix(suffix) for suffix in ('.out', '.err')]
    command = [*prefix, sys.executable, str(HERE.parents[1] / 'main.py'), *arguments]
    with self._logs[0].open('w') as out, self._logs[1].open('w') as err:
      super().__init__(command, **{'stdout': out, 'stderr': err, **options})

  def wait_for(self, condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
      assert self.poll() is None, self.ended()
      assert time.monotonic() < deadline
      time.sleep(0.02)

  def freeze_when(self, condition):
    """Leaves the process stopped, at a moment when `condition` holds."""

    def holds_while_frozen():
      if not condition():
        return False
      self.send_signal(signal.SIGSTOP)
      os.waitid(os.P_PID, self.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
      if not (holds := condition()):
        self.send_signal(signal.SIGCONT)
      return holds

    self.wait_for(holds_while_frozen)

  def ended(self):
    return Ended(self.wait(PATIENCE_SECONDS), *(log.read_text() for log in self._logs))


def write_examples(path, examples):
  pathlib.Path(path).write_text(''.join(json.dumps(example) + '\n' for example in examples))


def write_corpus():
  """An epoch takes about five steps, and evaluation ends in a batch that is not full."""
  draw = random.Random(0)
  for name, count, longest in ('train.jsonl', 40, 26), ('eval.jsonl', 21, 16):
    lengths = [draw.randrange(3, longest) for _ in range(count)]
    write_examples(name, [{'input_ids': draw.choices(range(3, 40), k=n)} for n in lengths])


def metrics(folder):
  """The lines of metrics.jsonl, without what depends on the clock."""
  lines = pathlib.Path(folder, 'metrics.jsonl').read_text().splitlines()
  return [
    {name: value for name, value in json.loads(line).items() if name not in _TIMINGS}
    for line in lines
  ]


def steps_logged(folder):
  path = pathlib.Path(folder, 'metrics.jsonl')
  return path.read_bytes().count(b'\n') if path.exists() else 0


def checkpoint(folder, step):
  return pathlib.Path(folder, 'checkpoints', f'checkpoint_{step:08d}').absolute()


def saved_steps(folder):
  paths = pathlib.Path(folder).glob('checkpoints/checkpoint_' + '[0-9]' * 8)
  return sorted(int(path.name[-8:]) for path in paths)


def leftovers(folder):
  """The names in checkpoints/ that are not those of a checkpoint."""
  names = {path.name for path in pathlib.Path(folder).glob('checkpoints/*')}
  return sorted(names - {checkpoint(folder, step).name for step in saved_steps(folder)})


def is_saving(folder):
  return any('tmp' in name for name in leftovers(folder))


def arrays(folder, step, item='weights'):
  """Read by Orbax alone."""
  handler, path = ocp.PyTreeCheckpointHandler(), checkpoint(folder, step) / item
  record = json.loads((path.parent / 'record' / 'metadata').read_text())
  on_host = dict.fromkeys(record['arrays'][item], ocp.RestoreArgs(restore_type=np.ndarray))
  return ocp.Checkpointer(handler).restore(path, restore_args=on_host)


def evaluation_in(row):
  """What `--mode=eval` should give for the step of this line of metrics.jsonl."""
  names = ('step', 'eval_loss', 'eval_perplexity', 'eval_token_accuracy')
  return {name: row[name] for name in names}


def assert_same_training(rows, expected):
  """For runs on other devices: the same batches, and the same figures up to rounding."""
  assert len(rows) == len(expected)
  for row, other in zip(rows, expected, strict=True):
    assert (row['step'], row['total_weights']) == (other['step'], other['total_weights'])
    assert row.keys() == other.keys()
    for name in row.keys() & {'loss', 'aux_loss', 'grad_norm', 'eval_loss'}:
      assert row[name] == pytest.approx(other[name], rel=1e-5), (row['step'], name)


def resume_beside_an_unbroken_run(folder):
  """Takes an interrupted run a few steps further. Returns its metrics, and an unbroken run's."""
  steps, newest = steps_logged(folder) + 4, saved_steps(folder)[-1]
  resumed = launch(folder, NUM_TRAIN_STEPS=steps, SAVE_INTERVAL_STEPS=ENDLESS)
  assert f'Resuming after step {newest}.' in resumed.out
  assert not leftovers(folder)
  launch('unbroken', NUM_TRAIN_STEPS=steps, SAVE_INTERVAL_STEPS=ENDLESS)
  assert [row['step'] for row in metrics(folder)] == list(range(1, steps + 1))
  return metrics(folder), metrics('unbroken')


def contents(folder):
  """The bytes of every file below a folder."""
  files = (path for path in pathlib.Path(folder).rglob('*') if '__pycache__' not in path.parts)
  return {str(path.relative_to(folder)): path.read_bytes() for path in files if path.is_file()}
