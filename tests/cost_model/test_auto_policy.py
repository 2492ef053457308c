"""CHECKPOINT_POLICY=auto: what it chooses, and that the step then follows the choice."""

import logging
import types

import jax
import pytest

from paxml_moe.base_layer.remat import Choice, named_bytes
from paxml_moe.config.job import Job, Overrides
from paxml_moe.cost_model import auto_policy, tuning
from paxml_moe.cost_model.workload import Workload
from paxml_moe.experiments.moe import MoeTransformer
from paxml_moe.hardware.chips import GIB
from paxml_moe.policy import Example, Policy
from paxml_moe.program import Program
from tests import tiny

ALL, PRODUCTS = Choice('save_everything', False), Choice(('*',), False)
FULL_REMAT = Choice('save_nothing', True)


class Small(MoeTransformer):
  NUM_LAYERS = 4
  MODEL_DIMS = 1024
  VOCAB_SIZE = 1024
  TOPOLOGY = 'h100-1'
  PLAIN_KERNELS = ['attention', 'experts']
  ICI_MESH_SHAPE = {}


def choice_of(**settings):
  return tiny.abstract_program_of(Small, **settings).auto_policy.choice


@pytest.fixture
def capacity(monkeypatch):
  """Has `auto` take the CPU for a GPU of this many bytes."""
  return lambda size: monkeypatch.setattr(auto_policy, 'capacity_bytes', lambda _: size)


def traced(program):
  return program.trace().jaxpr.jaxpr


def recomputed_names(program):
  return named_bytes(traced(program), only_recomputed=True).keys()


def scans_layers(program):
  layers = program.blueprint.num_layers
  return any(eqn.params.get('length') == layers for eqn in traced(program).eqns)


def test_it_is_the_default_on_gpus_only(monkeypatch):
  def stack(**settings):
    config = Job.create(MoeTransformer, Overrides(settings)).config.task.model.stack_tpl
    return config.checkpoint_policy, config.scan

  assert stack() == stack(TOPOLOGY='v5p-8') == ('save_nothing', True)
  assert stack(TOPOLOGY='a100-8') == ('auto', None)
  assert stack(TOPOLOGY='a100-8', CHECKPOINT_POLICY='save_context') == ('save_context', True)
  monkeypatch.setattr(jax, 'default_backend', lambda: 'gpu')
  assert stack() == ('auto', None)


@pytest.mark.slow
def test_it_keeps_less_as_the_capacity_falls(capacity):
  def setting_within(size):
    capacity(int(size / tuning.FILL))
    setting = tiny.abstract_program_of(Small, GLOBAL_BATCH_SIZE=32).auto_policy.setting
    assert setting.peak_bytes <= size
    return setting

  everything = setting_within(1000 * GIB)
  products = setting_within(everything.peak_bytes - 1)
  some = setting_within(products.peak_bytes - GIB)
  assert (everything.remat.policy, products.remat.policy) == (ALL.policy, PRODUCTS.policy)
  assert 'attention_context' in some.remat.policy and some.is_unrolled
  assert products.recomputed_share < some.recomputed_share


@pytest.mark.parametrize(
  ('settings', 'expected'),
  [
    ({'USE_REPEATED_LAYER': True}, Choice(('*',), True)),
    ({'USE_REPEATED_LAYER': False, 'GLOBAL_BATCH_SIZE': 256}, Choice('save_nothing', False)),
    ({'NUM_LAYERS': auto_policy.MAX_UNROLLED_LAYERS + 1}, Choice(('*',), True)),
    ({'NUM_LAYERS': 33, 'TOPOLOGY': 'h100-2', 'ICI_MESH_SHAPE': {'fsdp': 2}}, Choice(('*',), True)),
    ({'OFFLOAD': ['layer_inputs']}, PRODUCTS),
  ],
)
def test_it_works_within_the_other_settings(settings, expected):
  assert choice_of(**settings) == expected


def test_the_step_follows_the_choice(capacity):
  capacity(GIB)
  roomy = tiny.program_of(CHECKPOINT_POLICY='auto', NUM_LAYERS=3)
  assert not recomputed_names(roomy) and not scans_layers(roomy)
  scanned = tiny.program_of(CHECKPOINT_POLICY='auto', NUM_LAYERS=3, USE_REPEATED_LAYER=True)
  assert 'mixer.query' not in recomputed_names(scanned) and scans_layers(scanned)
  capacity(1)
  tight = tiny.program_of(CHECKPOINT_POLICY='auto', NUM_LAYERS=3)
  assert 'mixer.query' in recomputed_names(tight) and scans_layers(tight)


@pytest.mark.slow
def test_a_compiled_peak_that_does_not_fit_sends_it_down_to_full_remat(capacity, monkeypatch):
  capacity(GIB)
  program, compiled = tiny.program_of(CHECKPOINT_POLICY='auto'), []

  def peak_bytes(self, step):
    compiled.append((self.auto_policy.choice, step))
    return GIB if self.auto_policy.choice == ALL else GIB // 2

  monkeypatch.setattr(Program, 'peak_bytes', peak_bytes)
  step = program.compile()
  assert [choice for choice, _ in compiled] == [ALL, FULL_REMAT] and step is compiled[-1][1]
  assert 'rematted_computation' in step.as_text()
  assert 'rematted_computation/block_0' not in compiled[0][1].as_text()


def test_it_steps_down_by_as_much_as_the_compiled_peak_is_too_large():
  chooser = tiny.abstract_program_of(Small, GLOBAL_BATCH_SIZE=24).auto_policy
  limit = 0.95 * chooser.setting.strategy.chip.capacity_bytes
  assert chooser.confirm(int(limit)) and chooser.choice == ALL
  assert not chooser.confirm(int(limit) + 1) and chooser.choice == PRODUCTS
  first = chooser.setting.peak_bytes
  assert not chooser.confirm(int(limit) + 4 * GIB) and chooser.choice.scan
  assert first - 12 * GIB < chooser.setting.peak_bytes < first - 4 * GIB
  assert not chooser.confirm(int(limit) + 1) and chooser.choice == FULL_REMAT
  assert chooser.confirm(1000 * GIB)  # There is nothing leaner.


@pytest.mark.parametrize('fits', [True, False])
def test_it_steps_up_once_if_the_compiled_peak_leaves_room_and_back_if_that_does_not_fit(fits):
  chooser = tiny.abstract_program_of(Small, GLOBAL_BATCH_SIZE=96).auto_policy
  first, recomputed = chooser.choice, chooser.setting.recomputed_share
  assert not chooser.confirm(20 * GIB) and chooser.setting.recomputed_share < recomputed - 0.02
  if fits:
    assert chooser.confirm(20 * GIB) and chooser.choice != first
  else:
    assert not chooser.confirm(100 * GIB) and chooser.choice == first and chooser.confirm(20 * GIB)


def test_the_tightest_process_decides_for_all(monkeypatch):
  chooser = tiny.abstract_program_of(Small, GLOBAL_BATCH_SIZE=2).auto_policy
  assert chooser.choice == ALL
  monkeypatch.setattr(auto_policy.processes, 'gather', lambda own: [own, 100 * GIB])
  assert not chooser.confirm(GIB)
  monkeypatch.setattr(auto_policy.processes, 'gather', lambda own: [own, GIB])
  assert choice_of(GLOBAL_BATCH_SIZE=2) == FULL_REMAT


@pytest.mark.parametrize('rollout_steps', [1, 2])
def test_it_leaves_room_for_the_cache_and_the_older_weights_of_rollouts(rollout_steps):
  sampling = {'OBJECTIVE': 'grpo', 'REWARD': 'len', 'ROLLOUT_STEPS': rollout_steps}
  program = tiny.abstract_program_of(Small, GLOBAL_BATCH_SIZE=8, **sampling)
  cache = 8 * 4096 * 4 * 2 * 1024 * 2  # Rows, tokens, layers, keys and values, width, bfloat16.
  weights = 4 * program.blueprint.parameters * (rollout_steps > 1)
  limit = int(0.95 * program.chip.capacity_bytes - cache - weights)
  assert program.auto_policy.confirm(limit) and not program.auto_policy.confirm(limit + 1)


@pytest.mark.slow
def test_a_policy_for_rl_confirms_its_step_with_room_for_its_cache(capacity, monkeypatch):
  capacity(GIB)
  monkeypatch.setattr(Program, 'peak_bytes', lambda *_: int(0.95 * GIB))
  settings = {'CHECKPOINT_POLICY': 'auto', 'MAX_DECODE_STEPS': 2, 'ICI_MESH_SHAPE': {'data': -1}}
  policy = Policy(tiny.Tiny, settings)
  policy.update([Example([1, 2, 3])])
  assert policy._program.auto_policy.choice == FULL_REMAT and policy.step == 1


def test_a_gpu_that_is_not_listed_goes_by_all_that_jax_may_take_of_it(monkeypatch):
  memory = {'bytes_limit': 40 * GIB, 'bytes_in_use': 30 * GIB}
  gpu = types.SimpleNamespace(platform='gpu', device_kind='NVIDIA L40S', memory_stats=memory.copy)
  monkeypatch.setattr(jax, 'local_devices', lambda: [gpu])
  assert auto_policy.capacity_bytes(types.SimpleNamespace(mesh_device=gpu, chip=None)) == 40 * GIB
  for_h100 = tiny.abstract_program_of(Small)
  assert auto_policy.capacity_bytes(for_h100) == for_h100.chip.capacity_bytes


def test_a_model_that_cannot_be_estimated_gets_full_remat_and_a_warning(monkeypatch, caplog):
  def refuse(*_):
    raise ValueError('one row is too few')

  monkeypatch.setattr(Workload, '__init__', refuse)
  assert choice_of() == FULL_REMAT and 'one row is too few' in caplog.text


@pytest.mark.parametrize('topology', [None, 'v5p-8'])
def test_off_a_gpu_it_is_full_remat_and_says_so(topology, caplog):
  settings = {'CHECKPOINT_POLICY': 'auto', 'TOPOLOGY': topology, 'ICI_MESH_SHAPE': {'data': 4}}
  with caplog.at_level(logging.WARNING):
    assert Job.create(tiny.Tiny, Overrides(settings)).program(4).auto_policy.choice == FULL_REMAT
  assert 'save_nothing' in caplog.text
