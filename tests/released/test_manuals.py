"""Programs that follow an earlier release's manual still run.

Each release has a page here with its manual's Python examples. To add a release, copy those that
are new into a page of its own, and name their experiments in `EXPERIMENTS`.
"""

import json
import math
import pathlib
import re
import sys
from unittest import mock

import fiddle as fdl
import jax
import jax.numpy as jnp
import pytest

from paxml_moe import base_task, experiment_registry, experiments
from paxml_moe.base_layer import Layer, run_setting
from paxml_moe.config.identity import model_identity
from paxml_moe.config.job import Job, Overrides
from paxml_moe.hf import formats
from paxml_moe.hf.mapping import Rule, linear
from paxml_moe.policy import Policy
from paxml_moe.sweep.features.declaration import FEATURES
from tests import tiny
from tests.experiments import harness

# By release and file, such as '0.1.0/docs/pax.md', its blocks of code.
EXAMPLES = {
  f'{page.stem}/{section.split()[0]}': re.findall(r'```python\n(.*?)```', section, re.DOTALL)
  for page in sorted(pathlib.Path(__file__).parent.glob('*.md'))
  for section in page.read_text().split('\n## ')[1:]
}
SMALL_MODEL = {'HF_MODEL': str(harness.FIXTURES / 'granitemoe')}
# An example, one of its experiments, and knobs that replace downloads and earlier runs.
EXPERIMENTS = [
  ('0.1.0/docs/experiments.md', 'SmallMoe', {}),
  ('0.1.0/docs/experiments.md', 'SigmoidAfterOneDenseLayer', {}),
  ('0.1.0/docs/experiments.md', 'Wide', {}),
  ('0.1.0/docs/families.md', 'SandwichSmall', {}),
  ('0.1.0/docs/huggingface.md', 'TunedMoe', SMALL_MODEL),
  ('0.1.0/docs/layers.md', 'CosineMoe', {}),
  ('0.1.0/docs/pax.md', 'LmCloudSpmd2B', {}),
  ('0.2.0/examples/deeper_warm_start.py', 'OneLayerDeeper', {}),
  ('0.2.0/examples/ernie.py', 'ErnieSmall', {}),
  ('0.2.0/examples/expert_biases.py', 'BiasedMoe', {}),
  ('0.2.0/examples/hidden_state_loss.py', 'SteadyMoe', {}),
  ('0.2.0/examples/noisy_router.py', 'NoisyMoe', {}),
  ('0.2.0/docs/guides/cluster.md', 'Big', {}),
  ('0.2.0/docs/guides/fine-tune.md', 'Tuned', SMALL_MODEL),
  ('0.2.0/docs/guides/post-train.md', 'Preferences', SMALL_MODEL),
  ('0.2.0/docs/guides/post-train.md', 'Reinforce', SMALL_MODEL),
  ('0.2.0/docs/guides/pretrain.md', 'MyMoe', {}),
  ('0.2.0/docs/guides/router.md', 'Sharp', {}),
  ('0.2.0/docs/jobs.md', 'Logged', {}),
  ('0.2.0/docs/pax.md', 'LmCloudSpmd2B', {}),
]
each_experiment = pytest.mark.parametrize(
  ('example', 'name', 'knobs'), EXPERIMENTS, ids=[f'{row[0]}:{row[1]}' for row in EXPERIMENTS]
)


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
  """Works in an empty folder, and forgets whatever an example registers."""
  experiments.register_all()
  monkeypatch.chdir(tmp_path)
  monkeypatch.setattr(sys, 'path', list(sys.path))
  monkeypatch.setattr(experiment_registry, '_entries', {})
  others = {name: kind for name, kind in formats._formats.items() if name != 'ernie4_5'}
  monkeypatch.setattr(formats, '_formats', others)


def imported(example):
  """The example as a user's file, without its blocks that are single lines out of their context."""
  blocks = [block for block in EXAMPLES[example] if block.count('\n') > 1]
  file = pathlib.Path('post.py')  # The name by which one example finds its own reward function.
  file.write_text('\n'.join(block for block in blocks if 'saved_model.load' not in block))
  return experiment_registry.import_file(str(file))


def test_every_example_is_listed_or_has_a_test_of_its_own():
  others = {'examples/reinforce.py', 'examples/rewards.py', 'docs/layers.md', 'docs/sweep.md'}
  others |= {'docs/replay.md', 'docs/tasks.md'}
  unlisted = EXAMPLES.keys() - {example for example, _, _ in EXPERIMENTS}
  assert {example.partition('/')[2] for example in unlisted} == others


@each_experiment
def test_an_experiments_training_step_lowers(example, name, knobs):
  job = Job.create(getattr(imported(example), name), Overrides(knobs), mini=True, num_devices=8)
  program = job.program(jax.devices())
  assert program.lower(job.train_input.batch_fields(program.limits)).as_text()


@pytest.mark.slow
@each_experiment
def test_an_experiment_trains(example, name, knobs, launch):
  module = imported(example)
  flags = ['--mini', '--job_log_dir=job', '--fdl.NUM_TRAIN_STEPS=2']
  flags += [f'--fdl.{knob}={value}' for knob, value in knobs.items()]
  status, _, printed = launch(*flags, exp=f'{module.__file__}:{name}')
  assert status == 0, printed
  rows = map(json.loads, pathlib.Path('job/metrics.jsonl').read_text().splitlines())
  assert [math.isfinite(row['loss']) for row in rows] == [True, True]


def test_base_task_has_the_types_that_a_loss_receives():
  assert vars(base_task).keys() >= {'Batch', 'Prediction', 'Readout'}


def test_the_policy_gradient_experiment():
  experiment = imported('0.1.0/docs/replay.md').MyPolicy
  assert Job.create(experiment, Overrides(SMALL_MODEL), mini=True).task.clip_high == 0.28


def test_the_task_with_a_teacher():
  program = Job.create(imported('0.2.0/docs/tasks.md').Student).program(1)
  weights, batch = program.abstract_state.weights, program.abstract_batch()
  assert 'loss' in jax.eval_shape(program.eval_step, weights, batch)


@pytest.mark.slow
@pytest.mark.parametrize('release', ['0.1.0', '0.2.0'])
def test_the_loop_that_samples_and_updates(release):
  (reward,) = imported(f'{release}/examples/reinforce.py').main(rounds=1)
  assert 0 <= reward <= 1


def test_the_reward_function():
  reward = imported('0.2.0/examples/rewards.py').starts_with_answer
  assert reward([' 12 apples', 'twelve'], answer=[12, 12]) == [1.0, 0.0]


def test_loading_a_job_folder(capsys):
  knobs = {'VOCAB_SIZE': 264, 'TOKENIZER': 'bytes', 'MAX_DECODE_STEPS': 2}
  Policy(tiny.Tiny, knobs | {'ICI_MESH_SHAPE': {'fsdp': -1}}).save('runs/first')
  exec(EXAMPLES['0.2.0/docs/jobs.md'][0], {})
  assert 'def ' in capsys.readouterr().out


def test_the_rule_that_joins_two_kernels():
  (rule, *_) = eval(EXAMPLES['0.1.0/docs/families.md'][1], {'linear': linear})
  assert isinstance(rule, Rule)


def test_the_pooled_loss_and_the_run_setting():
  pooled_loss, declaration = EXAMPLES['0.2.0/docs/layers.md']
  source = f"""
class Pooling(Layer):
  {declaration}
  def __call__(self, x, ctx):
    probabilities = jax.nn.softmax(x.astype(jnp.float32))
    {pooled_loss}
    return x
"""
  names = {'Layer': Layer, 'run_setting': run_setting, 'jax': jax, 'jnp': jnp, '__name__': __name__}
  exec(source, names)

  class Pooled(tiny.Tiny):
    def ffn(self, layer):
      return fdl.Config(names['Pooling'])

  job = Job.create(Pooled, num_devices=1)
  assert 'spread' in str(job.program(jax.devices()[:1]).lower().out_info)
  assert not any(path.endswith('.tile') for path in model_identity(job.config.task.model))


def test_the_feature_of_the_sweep():
  with mock.patch.dict(FEATURES):
    FEATURES.pop('router_z_loss', None)
    imported('0.2.0/docs/sweep.md')
    assert FEATURES['router_z_loss'].applies_to(Job.create(tiny.Tiny))
