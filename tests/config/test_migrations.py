"""Stored jobs still match after config classes gain fields, move or get new names."""

import collections
import dataclasses
import importlib
import inspect
import json
import pkgutil
import types

import fiddle as fdl
import pytest

import paxml_moe.experiments
import paxml_moe.layers
import paxml_moe.tasks
from paxml_moe import templates
from paxml_moe.base_layer import Layer, run_setting
from paxml_moe.config import migrations, saved, tree
from paxml_moe.config.identity import model_identity
from paxml_moe.config.job import Job
from paxml_moe.errors import UserError
from paxml_moe.jobs import restore
from paxml_moe.jobs.checkpoint import Record
from paxml_moe.layers.moe.experts import Experts
from paxml_moe.layers.normalization import RmsNorm
from tests import tiny

OLD_NORM = 'paxml_moe.layers.old_home:OldNorm'


@pytest.fixture
def _renamed_norm(monkeypatch):
  monkeypatch.setitem(migrations.RENAMED, OLD_NORM, f'{RmsNorm.__module__}:RmsNorm')


def built_in_dataclasses():
  for package in paxml_moe.layers, paxml_moe.tasks:
    for module in pkgutil.walk_packages(package.__path__, f'{package.__name__}.'):
      importlib.import_module(module.name)
  paxml_moe.experiments.register_all()
  found, pending = collections.defaultdict(list), {object}
  seen = set(pending)
  while pending:
    pending = {child for kind in pending for child in type.__subclasses__(kind)} - seen
    seen |= pending
  for kind in seen:
    if dataclasses.is_dataclass(kind) and templates.is_built_in(kind):
      found[kind.__name__].append(kind)
  return found


def test_each_added_field_exists_and_is_keyword_only_with_a_default():
  classes = built_in_dataclasses()
  for name, fields in migrations.ADDED_FIELDS.items():
    signatures = [inspect.signature(kind).parameters for kind in classes[name]]
    (parameters,) = [found for found in signatures if fields[0] in found]
    for field in map(parameters.get, fields):
      assert field.kind == field.KEYWORD_ONLY and field.default is not field.empty, (name, field)


def test_each_renamed_class_exists():
  for name in migrations.RENAMED.values():
    assert pkgutil.resolve_name(name)


class Inheriting(Experts):
  pass


class Redeclaring(Experts):
  use_bias: bool = False


@pytest.mark.parametrize(
  ('kind', 'use_bias', 'is_recorded'),
  [
    (Experts, False, False),
    (Experts, True, True),
    (Inheriting, False, False),
    (Redeclaring, False, True),
  ],
)
def test_an_added_field_is_recorded_only_if_it_is_in_use(kind, use_bias, is_recorded):
  assert ('use_bias' in tree.flatten(fdl.Config(kind, use_bias=use_bias))) == is_recorded


@pytest.mark.usefixtures('_renamed_norm')
def test_a_saved_config_that_names_a_renamed_class_loads(tmp_path):
  job = Job.create(tiny.Tiny)
  text = json.dumps({'format_version': 1, **saved.encode_tree(job.name, job.config)})
  text = text.replace(migrations.RENAMED[OLD_NORM], OLD_NORM)
  assert json.dumps(OLD_NORM) in text
  (file := tmp_path / saved.FILE_NAME).write_text(text)
  assert tree.flatten(Job.create(saved.File(str(file)).experiment()).config) == tree.flatten(
    job.config
  )


@pytest.mark.usefixtures('_renamed_norm')
@pytest.mark.parametrize(('now', 'changes'), [('RmsNorm', 0), ('OldNorm', 0), ('LayerNorm', 1)])
def test_a_renamed_class_is_no_change_of_the_settings(now, changes):
  assert len(tree.differences({'norm_tpl': 'OldNorm'}, {'norm_tpl': now})) == changes


def job_with_own_layer(value, declare):
  """A job whose own layer has a field that earlier releases took for a run setting."""

  class Own(Layer):
    balance_loss_weight: float = declare(default=0.0)

    def __call__(self, x):
      return x

  class WithOwn(tiny.Tiny):
    def ffn(self, layer):
      return fdl.Config(Own, balance_loss_weight=value)

  return Job.create(WithOwn, num_devices=1)


def test_a_former_run_setting_may_differ_only_from_a_checkpoint_that_took_it_for_one():
  job = job_with_own_layer(0.2, dataclasses.field)
  program = job.program(1)
  weights = {path: {'shape': shape} for path, shape in program.model.stored.shapes.items()}

  def resume_from(earlier):
    identity = model_identity(earlier.config.task.model)
    record = Record(identity, {}, earlier.settings(), arrays={'weights': weights})
    restore.check_same_run(types.SimpleNamespace(record=record, path='job'), job, program)

  resume_from(job_with_own_layer(0.1, run_setting))
  with pytest.raises(UserError, match='balance_loss_weight: 0.1 -> 0.2'):
    resume_from(job_with_own_layer(0.1, dataclasses.field))
