"""What a run reports, on good batches and on bad ones."""

import json
import pathlib

import numpy as np
import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray

from paxml_moe.launcher.main import main
from tests.jobs import harness, tiny
from tests.jobs.harness import launch, metrics, saved_steps

POISONED = f'--exp={harness.HERE / "tiny.py"}:Poisoned'


def write_full_rows(*last_tokens):
  """One row for each token, so eight make a batch."""
  rows = ([*range(3 + at % 9, 19 + at % 9), token] for at, token in enumerate(last_tokens))
  harness.write_examples('train.jsonl', [{'input_ids': row} for row in rows])


def test_a_step_that_is_not_finite_is_skipped_and_counted():
  write_full_rows(*[5] * 38, tiny.INFINITE_LOSS, tiny.INFINITE_GRADIENT)
  knobs = {'NUM_TRAIN_STEPS': 5, 'SAVE_INTERVAL_STEPS': 1}
  warnings, rows = launch('job', POISONED, **knobs).err, metrics('job')

  (bad_loss,) = (row['step'] for row in rows if row['loss'] is None)
  (bad_gradient,) = (row['step'] for row in rows if row['grad_norm'] is None)
  assert bad_loss != bad_gradient
  for row in rows[1:]:
    step, is_bad = row['step'], row['step'] in (bad_loss, bad_gradient)
    assert row['skipped_steps'] == (step >= bad_loss) + (step >= bad_gradient)
    assert (f'Step {step} was skipped' in warnings) == is_bad
    for item in 'weights', 'optimizer':
      before, after = (harness.arrays('job', at, item) for at in (step - 1, step))
      assert all(np.isfinite(array).all() for array in after.values())
      assert {np.array_equal(before[name], after[name]) for name in after} == {is_bad}


def test_several_such_steps_in_a_row_stop_the_run_also_after_a_resume():
  write_full_rows(*[tiny.INFINITE_LOSS] * 8)
  for _ in range(2):
    assert 'Stopped at step 5' in launch('job', POISONED, status=1).err
    assert [row['skipped_steps'] for row in metrics('job')] == [1, 2, 3, 4, 5]
    assert saved_steps('job') == [3]


@pytest.mark.slow
def test_weights_that_overflow_are_not_saved():
  knobs = {'LEARNING_RATE': 3e38, 'WEIGHT_DECAY': 100.0, 'EVAL_DATA': None}
  assert 'is not finite, so it was not saved' in launch('job', status=1, **knobs).err
  assert not saved_steps('job')


def test_a_batch_with_no_target_has_loss_0_and_a_warning():
  masked = {'input_ids': list(range(3, 20)), 'loss_mask': [0] * 17}
  harness.write_examples('train.jsonl', [masked] * 15 + [masked | {'loss_mask': [1] * 17}])
  warnings = launch('job', NUM_TRAIN_STEPS=2, EVAL_DATA=None).err
  (empty,) = (row for row in metrics('job') if not row['total_weights'])
  assert (empty['loss'], empty['skipped_steps']) == (0, 0)
  assert empty['grad_norm'] is not None
  assert f'Step {empty["step"]} has no target' in warnings


def test_evaluation_is_the_mean_over_every_example_once(baseline):
  # Other meshes are held to this same figure where runs move between them.
  launch(baseline, '--mode=score', '--input=eval.jsonl', '--output=scores.npz')
  examples = map(json.loads, pathlib.Path('eval.jsonl').read_text().splitlines())
  targets = sum(len(example['input_ids']) - 1 for example in examples)
  expected = -np.load('scores.npz')['logprobs'].sum(dtype=np.float64) / targets
  assert metrics(baseline)[-1]['eval_loss'] == pytest.approx(expected, rel=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
  'mesh', [{'data': 8}, {'fsdp': 2, 'context': 2, 'tensor': 2}, {'data': 2, 'expert': 4}], ids=str
)
def test_evaluation_is_the_same_on_any_mesh(baseline, mesh):
  launch(baseline, '--mode=eval', '--cpu_devices=8', '--json=result.json', ICI_MESH_SHAPE=mesh)
  result = json.loads(pathlib.Path('result.json').read_text())
  assert result['eval_loss'] == pytest.approx(metrics(baseline)[-1]['eval_loss'], rel=1e-6)
  assert result == pytest.approx(harness.evaluation_in(metrics(baseline)[-1]), rel=1e-5)


def test_the_report_gives_perplexity_and_token_accuracy(baseline):
  assert main(['--mode=report', str(baseline), '--output=page.html']) == 0
  last, page = metrics(baseline)[-1], pathlib.Path('page.html').read_text()
  assert last['eval_perplexity'] == pytest.approx(np.exp(last['eval_loss']))
  assert f'<td>{last["eval_perplexity"]:.3f}</td>' in page
  assert f'<td>{last["eval_token_accuracy"]:.2%}</td>' in page


def test_tensorboard_holds_the_loss_and_the_balance_loss(baseline):
  launch('job', '--enable_summary_writer', NUM_TRAIN_STEPS=3)
  shown = EventAccumulator('job/summaries/train').Reload()
  found = {
    (name, event.step): make_ndarray(event.tensor_proto)
    for name in shown.PluginTagToContent('scalars')
    for event in shown.Tensors(name)
  }
  for row in metrics(baseline)[:3]:
    for name in 'loss', 'balance_loss':
      assert 0 < found[name, row['step']] == np.float32(row[name])
  assert ('eval_loss', 3) in found
  assert not (baseline / 'summaries').exists()


def test_tensorboard_shows_each_step_once_after_a_rollback():
  launch('job', '--enable_summary_writer', NUM_TRAIN_STEPS=6)
  launch('job', '--enable_summary_writer', '--rollback=3', NUM_TRAIN_STEPS=5)
  shown = EventAccumulator('job/summaries/train').Reload()
  assert [event.step for event in shown.Tensors('loss')] == [1, 2, 3, 4, 5]
  assert [event.step for event in shown.Tensors('eval_loss')] == [3, 5]
