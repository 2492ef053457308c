"""What the benchmark's stages measure and check."""

import json
import math
import re

import fiddle as fdl
import jax
import numpy as np
import pytest
from fiddle import daglish

from benchmarks.gpu import device_sweep, kernel_times, kernels, measure, workloads
from benchmarks.gpu.stages import SWEPT
from benchmarks.gpu.workloads import Workload
from paxml_moe import experiment_registry, experiments
from paxml_moe.base_layer import Layer
from paxml_moe.config.job import Job, Overrides
from paxml_moe.experiments.huggingface.experiment import HuggingFace
from paxml_moe.kernels.backend import Backend
from paxml_moe.kernels.op_spec import Implementation
from paxml_moe.sweep.goldens import Golden

# Of a profile: twice its first symbol, and once each of the other two. Durations are 1 to 5 ms.
EVENTS = ' '.join(
  f'events {{ metadata_id: {symbol} duration_ps: {milliseconds * 10**9} }}'
  for symbol, milliseconds in [(1, 3), (2, 1), (1, 5), (3, 2)]
)


@pytest.fixture(autouse=True)
def _registered():
  experiments.register_all()


class ScriptedStep:
  def __init__(self, seconds, loss=1.0):
    self._seconds, self.loss = iter(seconds), loss

  def __call__(self):
    return next(self._seconds)


def test_the_time_is_the_median_after_the_warm_up():
  timing = measure.time_steps(ScriptedStep([60, 50, 50, *[2] * 6, *[30] * 4]), tokens=100)
  assert (timing['step_seconds'], timing['tokens_per_second']) == (2, 50)
  assert timing['compile_seconds'] == 58


def test_a_step_that_diverges_gives_no_time():
  with pytest.raises(SystemExit, match='is nan'):
    measure.time_steps(ScriptedStep([1] * 13, math.nan), tokens=100)


@pytest.mark.parametrize('name, billions', [('granite', 1.335), ('qwen3', 3.115)])
def test_the_full_size_models_build(tmp_path, name, billions):
  file = workloads.write_settings(tmp_path, Workload(name, 'packed'), False, 2, False)
  job = Job.create(HuggingFace, Overrides(json.loads(file.read_text())))
  program = job.program(1)
  assert program.blueprint.parameters / 1e9 == pytest.approx(billions, abs=1e-3)
  for row in next(job.train_input.open(program.limits)).segment_ids:
    assert np.bincount(row)[1:8].tolist() == [585] * 7


def test_a_gpus_profile_gives_each_kernels_time_once():
  def plane(name, *lines):
    symbols = ['down_mosaic_gpu_kernel', 'loop_convert_fusion', 'nvjet_tst_128x256']
    text = ''.join(f'lines {{ name: "{line}" {EVENTS} }}' for line in lines)
    for key, symbol in enumerate(symbols, 1):
      text += f'event_metadata {{ key: {key} value {{ id: {key} name: "{symbol}" }} }}'
    return f'planes {{ name: "{name}" {text} }}'

  planes = plane('/host:CPU', 'Stream of calls'), plane('/device:GPU:0', 'Stream #7', 'XLA Ops')
  found = kernel_times.read(jax.profiler.ProfileData.from_text_proto(''.join(planes)), 2, 'gpu')
  assert found == {'down': (4e-3, 1), kernel_times.OTHER: (1.5e-3, 1)}
  with pytest.raises(SystemExit, match='no work'):
    kernel_times.read(jax.profiler.ProfileData.from_text_proto(planes[0]), 2, 'gpu')


def test_an_op_alone_is_timed_with_the_flops_of_its_unmasked_pairs():
  whole, packed = kernels.attention_cases(toy=True)
  _, groups, _ = packed.draw()
  is_seen = np.tril((groups[0][:, None] == groups[0]) & (groups[0] > 0))
  assert packed.flops / whole.flops == packed.unmasked_share == is_seen.sum() / (64 * 65 / 2)
  for case in (whole, packed):
    timed = kernels.time_case(case)
    assert timed['flops_per_second'] == case.flops / timed['seconds'] > 0
    assert timed['kernels'][0].startswith('attention') and not timed['fallbacks']


def test_on_a_gpu_a_kernel_that_is_not_tuned_or_has_failed_is_a_fallback():
  taken = [
    Implementation('attention', 'second best', is_tuned=True),
    Implementation('experts', 'XLA'),
  ]
  found = kernels.describe_kernels(taken, ['The best failed.'], Backend('gpu'))
  assert found['fallbacks'] == ['The best failed.', 'experts: XLA']


def layers_of(experiment):
  job = Job.create(experiment, Overrides(experiment().stand_ins()), mini=True, num_devices=1)
  nodes = (node for node, _ in daglish.iterate(job.config.task.model))
  built = {fdl.get_callable(node) for node in nodes if isinstance(node, fdl.Buildable)}
  return {kind.__name__ for kind in built if isinstance(kind, type) and issubclass(kind, Layer)}


def test_the_swept_experiments_hold_every_kind_of_layer_and_sort_their_tokens():
  swept = set().union(*(layers_of(experiment_registry.get(name)) for name in SWEPT))
  assert 'GatedDeltaNet' in swept and 'DenseDispatch' not in swept
  for entry in experiment_registry.select(None, []):
    if entry.experiment.__module__.startswith('paxml_moe.'):
      assert layers_of(entry.experiment) <= swept, entry.name


@pytest.mark.slow
def test_the_sweep_fails_a_loss_that_is_as_far_off_as_tf32_would_be(tmp_path):
  name = SWEPT[0]
  golden = Golden.of(experiment_registry.get(name)).path
  shifted = re.sub(
    r'(?m)^loss: (\S+)', lambda match: f'loss: {float(match[1]) * 1.0001}', golden.read_text()
  )
  (tmp_path / golden.name).write_text(shifted)
  losses, rounding = device_sweep.sweep([name], str(tmp_path), tmp_path / 'sweep.json')
  assert losses.failed and 'loss differs by 1.0e-04' in losses.detail and rounding.passed
  assert json.loads((tmp_path / 'sweep.json').read_text()) == [losses._asdict(), rounding._asdict()]


@pytest.mark.slow
class TestTransformersSide:
  @pytest.fixture
  def build(self, tmp_path):
    pytest.importorskip('torch')
    from benchmarks.gpu import their_step

    def build(remat=False, variant='', **changes):
      file = workloads.write_settings(tmp_path, Workload('granite', variant), True, 2, remat)
      return their_step.build(json.loads(file.read_text()) | changes, 'cpu')

    return build

  @pytest.mark.parametrize('remat', [False, True])
  def test_bfloat16_copies_follow_float32_weights(self, build, remat):
    import torch

    step = build(remat)
    before = [master.clone() for master in step.masters]
    step()
    assert step.model.is_gradient_checkpointing == remat
    for copy, master, old in zip(step.model.parameters(), step.masters, before, strict=True):
      assert (copy.dtype, master.dtype) == (torch.bfloat16, torch.float32)
      assert not torch.equal(master, old) and torch.equal(copy, master.bfloat16())

  def test_packed_documents_that_see_each_other_are_refused(self, build):
    from benchmarks.gpu.their_step import check_documents_are_masked

    check_documents_are_masked(step := build(variant='packed'))
    step.logits = lambda batch: step.model(batch.inputs, use_cache=False).logits
    with pytest.raises(SystemExit, match='with an earlier document'):
      check_documents_are_masked(step)

  def test_experts_in_float32_or_in_a_loop_are_refused(self, build):
    import torch

    from benchmarks.gpu.their_step import check_kernels

    with pytest.raises(SystemExit, match='grouped_mm in torch.float32'):
      check_kernels(build(FPROP_DTYPE='float32').model, torch.bfloat16)
    (model := build().model).set_experts_implementation('eager')
    with pytest.raises(SystemExit, match=r"called \['scaled_dot_product_attention"):
      check_kernels(model, torch.bfloat16)
