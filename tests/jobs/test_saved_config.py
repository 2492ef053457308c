import json
import pathlib

import fiddle as fdl
import jax.numpy as jnp
import pytest
from flax import linen as nn

from paxml_moe import experiment_registry, experiments
from paxml_moe.config import saved, tree, trust
from paxml_moe.config.job import Job
from paxml_moe.errors import UserError
from paxml_moe.launcher import main
from tests import tiny
from tests.jobs.harness import launch, metrics

MINE = """
import fiddle as fdl
from paxml_moe.base_layer import Layer
from tests.tiny import Tiny

class Halve(Layer):
  def __call__(self, x):
    return x / 2

class Mine(Tiny):
  def norm(self):
    return fdl.Config(Halve)
"""


def reloaded(job, trust_code=True):
  content = {'format_version': 1, **saved.encode_tree(job.name, job.config)}
  pathlib.Path('saved.json').write_text(json.dumps(content))
  with trust.granted(trust_code):
    return Job.create(saved.File('saved.json').experiment())


def test_a_saved_config_trains_as_its_class_did(baseline):
  launch('again', f'--exp={baseline}/experiment.json', '--fdl.task.train.num_train_steps=3')
  assert metrics('again') == metrics(baseline)[:3]
  assert main.run(['--job_log_dir=again', '--cpu_devices=1'])['step'] == 3
  assert 'set a path' in launch('x', f'--exp={baseline}/experiment.json', SEED=1, status=2).err


def test_every_registered_experiment_comes_back_whole():
  experiments.register_all()
  for entry in experiment_registry.select('paxml_moe.*'):
    job = Job.create(entry.experiment, mini=True)
    assert reloaded(job, trust_code=False).config == job.config, entry.name


def test_a_users_layer_is_found_again_by_its_file(tmp_path):
  (file := tmp_path / 'my_layers.py').write_text(MINE)
  job = Job.create(experiment_registry.get(f'{file}:Mine'))
  assert reloaded(job).config == job.config
  assert f'{file}:Halve' in (text := pathlib.Path('saved.json').read_text())
  pathlib.Path('saved.json').write_text(text.replace('my_layers.py', 'gone.py'))
  with (
    pytest.raises(UserError, match='needs .*gone.py:Halve, which cannot be imported'),
    trust.granted(True),
  ):
    saved.File('saved.json').experiment()


def test_linen_modules_come_back_and_a_lambda_is_an_error_only_on_loading():
  class WithLinen(tiny.Tiny):
    def norm(self):
      return fdl.Config(nn.LayerNorm, dtype=jnp.float32)

  job = Job.create(WithLinen)
  assert reloaded(job).config == job.config
  tree.assign(job.config, 'task.model.final_norm_tpl.bias_init', lambda *_: 0)
  with pytest.raises(UserError, match='task.model.final_norm_tpl.bias_init could not be saved'):
    reloaded(job)


@pytest.mark.parametrize('encoding', ['utf-8-sig', 'utf-16'])
def test_a_config_that_an_editor_saved_again_still_loads(baseline, encoding):
  text = (baseline / 'experiment.json').read_text()
  pathlib.Path('edited.JSON').write_text(text, encoding, newline='\r\n')
  assert 'Parameters' in launch('job', '--exp=edited.JSON', '--mode=describe').out


@pytest.mark.parametrize(
  ('edit', 'message'),
  [
    (lambda text: text[:-9], 'is not JSON'),
    (lambda text: json.dumps({'model_type': 'llama'}), 'HF_MODEL'),
    (lambda text: text.replace('"format_version": 1', '"format_version": 2'), 'newer release'),
    (lambda text: text.replace('"clip_norm"', '"clip_nrom"'), 'task.train.learner'),
  ],
)
def test_a_broken_config_is_a_clear_error(baseline, edit, message):
  pathlib.Path('broken.json').write_text(edit((baseline / 'experiment.json').read_text()))
  assert message in launch('job', '--exp=broken.json', status=2).err
