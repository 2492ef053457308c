"""A model on a quantized base, against the float32 model that has the rounded values."""

import functools

import jax
import numpy as np
import pytest

from paxml_moe.inference import checks
from paxml_moe.kernels import backend
from paxml_moe.kernels.expert_mlp import every_expert
from paxml_moe.training.step import objective
from tests import tiny
from tests.model.nf4 import in_nf4

KNOBS = {'LORA_RANK': 2, 'MODEL_DIMS': 128, 'NUM_EXPERTS': 12}
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@functools.cache
def adapters():
  blueprint, random = tiny.program_of(**KNOBS).blueprint, np.random.default_rng(0)
  shapes = blueprint.shapes
  return {path: 0.1 * random.standard_normal(shapes[path], 'f') for path in blueprint.adapter_paths}


@functools.cache
def expected_step():
  program = tiny.program_of(**KNOBS)
  weights = jax.device_get(program.initial_weights()) | adapters()
  for path in program.blueprint.base_paths:
    if (spec := program.blueprint.weights[path]).matrix:
      weights[path] = in_nf4(weights[path], spec)
    elif 'vocab' in spec.axes:
      weights[path] = weights[path].astype('bfloat16').astype('float32')
  return tiny.one_step(program, weights=weights)


def quantized(**knobs):
  program = tiny.program_of(**KNOBS, FROZEN_DTYPE='nf4', **knobs)
  return program, jax.device_get(program.initial_weights()) | adapters()


@pytest.mark.parametrize(
  'knobs',
  [
    {},
    {'ICI_MESH_SHAPE': {'fsdp': 2, 'expert': 2, 'tensor': 2}, 'PREFETCH_WEIGHTS': True},
    slow({'PLAIN_KERNELS': ['experts'], 'USE_REPEATED_LAYER': False}),
    slow({'MOE_CHUNK_EXPERTS': 4}),
    slow({'ICI_MESH_SHAPE': {'fsdp': 8}, 'SHARD_MODE': 'auto', 'MOE_CHUNK_EXPERTS': 4}),
  ],
  ids=str,
)
def test_a_step_is_that_of_the_rounded_model(knobs):
  program, weights = quantized(**knobs)
  (found, gradients, _), (expected, wanted, _) = (
    tiny.one_step(program, weights=weights),
    expected_step(),
  )
  assert found['loss'] == pytest.approx(expected['loss'], rel=1e-6)
  tiny.assert_same_gradients(gradients, wanted)


@pytest.mark.parametrize('dtype', ['float32', 'bfloat16'])
@pytest.mark.parametrize(('ffn', 'attention'), [('moe', 'int8'), ('dense', 'nf4')])
def test_an_moe_has_only_its_experts_in_nf4_with_scales_in_its_own_dtype(ffn, attention, dtype):
  program = tiny.program_of(LORA_RANK=2, FROZEN_DTYPE='nf4', FPROP_DTYPE=dtype, FFN_PATTERN=[ffn])
  formats = {path: spec.quantized for path, spec in program.blueprint.weights.items()}
  formats = {path: format for path, format in formats.items() if format}
  assert {format.name for path, format in formats.items() if '.mixer.' in path} == {attention}
  of_ffn = {(format.name, format.scales) for path, format in formats.items() if '.ffn.' in path}
  assert of_ffn == {('nf4', dtype)}


@pytest.mark.parametrize('policy', ['save_everything', 'save_dot_only', ['*']])
def test_no_policy_keeps_unpacked_weights_for_the_backward_pass(policy):
  program = tiny.program_of(**KNOBS, FROZEN_DTYPE='nf4', CHECKPOINT_POLICY=policy, NUM_LAYERS=3)
  specs = program.blueprint.weights.values()
  gradients = functools.partial(objective.gradients, program.task, program.model)
  trace = program.jit(gradients).trace(program.abstract_state.weights, program.abstract_batch())
  scans = [step for step in trace.jaxpr.eqns if step.primitive.name == 'scan']
  stacked = {result.aval.shape for scan in scans for result in scan.outvars}
  assert (3, 16, 16, 128) in stacked  # The layers' inputs.
  assert not stacked & {spec.stacked_shape for spec in specs if spec.quantized}


def test_decoding_unpacks_only_the_chosen_experts_and_agrees_with_scoring(monkeypatch):
  banks, picked = [], every_expert.picked
  monkeypatch.setattr(every_expert, 'picked', lambda *all: banks.append(all) or picked(*all))
  monkeypatch.setattr(backend, 'is_one_cpu', lambda: False)  # A CPU has its own way.
  program = tiny.program_of(**KNOBS | {'NUM_EXPERTS': 64}, FROZEN_DTYPE='int8')
  weights = program.initial_weights()
  weights |= {path: weights[path] + 0.05 for path in program.blueprint.adapter_paths}
  checks.check_decoding(program, weights, use_cache=True)
  assert banks
