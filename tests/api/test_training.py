"""`paxml_moe.train` is the launcher's training."""

import json
import os
import pathlib
import shutil
import signal
import sys
import types

import numpy as np
import pytest

import paxml_moe
from paxml_moe import experiment_registry
from paxml_moe.errors import UserError
from paxml_moe.launcher import main
from tests.api import small
from tests.api.small import RECORDS, Small

SAME = {'cpu_devices': 1, 'EVAL_SPLIT': 0.2, 'verbose': False}


def losses(rows):
  return [(row['loss'], row.get('eval_loss')) for row in rows]


def test_callbacks_get_each_line_of_the_metrics(trained):
  run, rows = trained
  assert rows == run.metrics and [row['step'] for row in rows] == [1, 2, 3, 4, 5, 6]
  assert (run.loss, run.eval_loss) == losses(rows)[-1]
  assert list(run.checkpoints) == [3, 6] and run.best_checkpoint == run.checkpoints[6]


@pytest.mark.slow
def test_the_launcher_gives_the_same_losses_and_resumes_the_folder(trained):
  pathlib.Path('data.jsonl').write_text(''.join(json.dumps(one) + '\n' for one in RECORDS))
  knobs = ['--fdl.TRAIN_DATA=data.jsonl', '--fdl.EVAL_SPLIT=0.2', '--fdl.NUM_TRAIN_STEPS=9']
  assert not main.main([f'--exp={small.__file__}:Small', '--cpu_devices=1', *knobs])
  theirs = list(map(json.loads, pathlib.Path('runs/Small/metrics.jsonl').read_text().splitlines()))
  assert losses(trained[0].metrics) == losses(theirs[:6])

  branch = paxml_moe.train(None, 'on', branch_from=trained[0], NUM_TRAIN_STEPS=7, cpu_devices=1)
  assert not main.main(['--job_log_dir=on', '--fdl.NUM_TRAIN_STEPS=9', '--cpu_devices=1'])
  assert len(branch.metrics) == 7
  assert paxml_moe.train(job_log_dir='on', cpu_devices=1).loss == theirs[-1]['loss']


@pytest.mark.slow
@pytest.mark.parametrize('kind', ['texts', 'dataset', 'transformed', 'frame', 'of frames', 'array'])
def test_data_in_memory_of_any_kind_trains_alike(trained, kind):
  import datasets
  import pandas

  dataset, texts = datasets.Dataset.from_list(RECORDS), [record['text'] for record in RECORDS]
  shouted = datasets.Dataset.from_dict({'text': [text.upper() for text in texts]})
  data = {
    'texts': texts,
    'dataset': dataset,
    'transformed': shouted.with_transform(lambda rows: {'text': [*map(str.lower, rows['text'])]}),
    'frame': dataset.to_pandas().assign(date=pandas.Timestamp('2020-01-01'), score=np.nan),
    'of frames': dataset.with_format('pandas'),
    'array': np.array(texts),
  }[kind]
  run = paxml_moe.train(Small, TRAIN_DATA=data, SEED=np.int64(0), **SAME)
  assert losses(run.metrics) == losses(trained[0].metrics)


@pytest.mark.slow
def test_a_finished_run_is_never_returned_for_other_settings():
  first = paxml_moe.train(Small, TRAIN_DATA=RECORDS, **SAME)
  assert paxml_moe.train(Small, TRAIN_DATA=RECORDS, **SAME).loss == first.loss
  with pytest.raises(UserError, match='other settings:\n  LEARNING_RATE'):
    paxml_moe.train(Small, TRAIN_DATA=RECORDS, LEARNING_RATE=0.1, **SAME)
  with pytest.raises(UserError, match='other data(.|\n)*add new_phase=True'):
    paxml_moe.train(Small, TRAIN_DATA=RECORDS[1:], **SAME)
  with pytest.raises(UserError, match='a run of 6 steps, and this one has 4'):
    paxml_moe.train(Small, TRAIN_DATA=RECORDS, NUM_TRAIN_STEPS=4, WARMUP_STEPS=0, **SAME)

  branching = {'branch_from': 'runs/Small', 'NUM_TRAIN_STEPS': 7, 'cpu_devices': 1}
  paxml_moe.train(None, 'branch', **branching)
  shutil.rmtree('runs')
  assert paxml_moe.train(None, 'branch', NUM_TRAIN_STEPS=8, cpu_devices=1).step == 8
  paxml_moe.train(Small, TRAIN_DATA=RECORDS, LEARNING_RATE=0.1, **SAME)
  with pytest.raises(UserError, match='no longer holds this run'):
    first.score('Hi')
  with pytest.raises(UserError, match='trained anew'):
    paxml_moe.train(None, 'branch', **branching)


@pytest.mark.slow
def test_a_reward_that_has_no_name_is_compared_by_its_code_and_not_needed_to_load():
  knobs = {'OBJECTIVE': 'grpo', 'GROUP_SIZE': 2, 'NUM_TRAIN_STEPS': 1, **SAME}
  knobs |= {'TRAIN_DATA': [{'prompt': record['text'][:6]} for record in RECORDS[:10]]}
  longer = lambda completions, **_: [len(text) for text in completions]  # noqa: E731
  shorter = lambda completions, **_: [-len(text) for text in completions]  # noqa: E731
  for _ in range(2):
    run = paxml_moe.train(Small, REWARD=longer, **knobs)
  with pytest.raises(UserError, match=r'reward \(code\)'):
    paxml_moe.train(Small, REWARD=shorter, **knobs)
  assert (model := paxml_moe.load(run, TEMPERATURE=0)).export('out')['step'] == 1
  with pytest.raises(UserError, match='Give the function again'):
    paxml_moe.load(run).evaluate()
  assert model.score('Hi').logprob == run.score('Hi').logprob


@pytest.mark.slow
@pytest.mark.parametrize('raised', [ZeroDivisionError, KeyboardInterrupt])
def test_a_run_that_is_stopped_saves_and_resumes(trained, raised):
  def stop(row):
    if row['step'] == 1:
      _ = os.kill(os.getpid(), signal.SIGINT) if raised is KeyboardInterrupt else 1 / 0

  knobs = {'TRAIN_DATA': RECORDS, 'SAVE_INTERVAL_STEPS': 100, **SAME}
  with pytest.raises(raised):
    paxml_moe.train(Small, 'job', callbacks=stop, **knobs)
  assert os.listdir('job/checkpoints') == ['checkpoint_00000003']
  assert losses(paxml_moe.train(Small, 'job', **knobs).metrics) == losses(trained[0].metrics)


@pytest.mark.parametrize(
  ('arguments', 'message'),
  [
    ({'learning_rate': 1}, 'Did you mean LEARNING_RATE'),
    ({'experiment': None}, r'train\(\) needs experiment\.'),
    ({'experiment': Small()}, 'not a subclass'),
    ({'rollback': -1}, 'rollback: expected a whole number'),
    ({'branch_from': 'nowhere'}, 'branch_from needs a new job_log_dir'),
    ({'callbacks': ['print']}, 'must be a function'),
    ({'TRAIN_DATA': []}, 'TRAIN_DATA is empty'),
    ({'TRAIN_DATA': ['1+1=2', '2+2=4']}, 'If these are texts'),
    ({'TRAIN_DATA': iter(RECORDS)}, 'has no length or no order'),
    ({'TRAIN_DATA': {'train': RECORDS}}, r"data\['train'\]"),
    ({'TRAIN_DATA': [{'text': 'a'}, {'text': print}]}, 'record 2, cannot be written'),
  ],
)
def test_a_mistake_is_an_error_in_the_words_of_python(arguments, message):
  with pytest.raises(UserError, match=message) as caught:
    paxml_moe.train(**{'experiment': Small} | arguments)
  assert '--' not in str(caught.value)


@pytest.mark.slow
def test_a_notebooks_class_may_be_defined_again_and_may_go(monkeypatch):
  monkeypatch.setitem(sys.modules, '__main__', notebook := types.ModuleType('__main__'))
  monkeypatch.setattr(experiment_registry, '_entries', dict(experiment_registry._entries))
  cell = '@register\nclass Mine(Small):\n  EXPERT_DIMS = property(lambda self: self.MODEL_DIMS)'
  vars(notebook).update(Small=Small, register=experiment_registry.register)
  for _ in range(2):
    exec(cell, vars(notebook))
  score = paxml_moe.train('Mine', TRAIN_DATA=RECORDS, **SAME).score('1 plus 1').logprob
  del notebook.Mine
  assert (model := paxml_moe.load('runs/Mine')).score('1 plus 1').logprob == score
  assert model.export('out')['model_type'] == 'qwen3_moe'
