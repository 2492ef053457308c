"""The calculator example learns, and resumes exactly."""

import pathlib
import runpy
import signal

import numpy as np
import pytest

from tests.jobs import harness

pytestmark = pytest.mark.slow
EXAMPLE = pathlib.Path(__file__).parents[2] / 'examples' / 'calculator.py'
REINFORCE = f'--exp={EXAMPLE}:Reinforce'


def test_grpo_teaches_a_model_to_call_a_calculator_and_resumes_after_a_kill(tmp_path):
  runpy.run_path(str(EXAMPLE), run_name='__main__')
  harness.launch('imitated', f'--exp={EXAMPLE}:Imitate')

  def start(job, **knobs):
    """A process of its own rounds differently from this one, which has eight devices."""
    arguments = harness.arguments(job, REINFORCE, SAVE_INTERVAL_STEPS=15, **knobs)
    return harness.Process(tmp_path / job, arguments)

  before, after = [], []
  for seed in range(3):
    arguments = harness.arguments(job := f'job{seed}', REINFORCE, '--mode=eval', SEED=seed)
    before.append(harness.main.run(arguments))
    assert start(job, SEED=seed).ended().status == 0
    after.append(harness.metrics(job)[-1])
  for name in 'eval_reward', 'eval_tool_calls':
    old, new = (np.array([row[name] for row in rows]) for rows in (before, after))
    print(f'{name}: {old} before, {new} after')
    assert new.min() - old.max() > max(np.ptp(old), np.ptp(new), 0.2)

  process = start('killed')
  try:
    process.freeze_when(lambda: harness.saved_steps('killed') == [15])
  finally:
    process.send_signal(signal.SIGKILL)
    process.wait()
  assert 'Resuming after step 15' in start('killed').ended().out
  assert harness.metrics('killed') == harness.metrics('job0')
