"""On one CPU device, the experts go tile by tile, and read their matrices in their stack."""

import re

import jax.numpy as jnp
import pytest

from paxml_moe.config.job import Overrides
from paxml_moe.sharding import Stored
from paxml_moe.sharding.storage import InStack
from paxml_moe.sweep import runs
from paxml_moe.sweep.subject import Subject
from tests import tiny
from tests.sweep import traces
from tests.sweep.designs import BUILT_IN


def slices_of_experts(program):
  """How often the compiled step takes one layer's matrices out of a stack."""
  step = program.lower().compile()
  return len(re.findall(r'f32\[1,8,16,8\]\S* dynamic-slice\(', step.as_text()))


@pytest.mark.parametrize('policy', ['save_everything', 'save_nothing'])
def test_the_gradients_are_those_of_the_dense_dispatch(policy):
  _, expected, _ = tiny.one_step(tiny.program_of(MOE_DISPATCH='dense'))
  _, gradients, _ = tiny.one_step(tiny.program_of(MOE_DISPATCH='ring', CHECKPOINT_POLICY=policy))
  tiny.assert_same_gradients(gradients, expected)


@pytest.mark.slow
@pytest.mark.parametrize(
  ('family', 'features'),
  [
    ('Mixtral8x7B', 'ring remat lora accumulation dropout'),
    ('Mixtral8x7B', 'all_to_all names offload mtp frozen unrolled'),
    ('Mixtral8x7B', 'ring bfloat16 distillation'),
    ('GptOss120B', 'ring_3d replay auto lora grpo names'),
    ('GptOss120B', 'ring bfloat16 remat'),
    ('Quickstart', 'ring accumulation mhc batch_balance muon'),
    ('Qwen3Dense8B', 'ring upcycling frozen remat'),
  ],
)
def test_it_goes_with_the_other_features(family, features):
  """The sweep's own runs give every sorted dispatch several devices."""
  checks = runs.RunChecks(Subject(BUILT_IN[family], Overrides()))
  run, expected = checks.make(names := features.split())
  runs.assert_agrees(names, run, expected)
  assert all(traces.has_acted(name, run) for name in names[1:])
  called = {one.params['name'] for one in run.operations('jit')}
  assert 'run_iteration' in called and 'weight_gradients' not in called


def test_no_layers_experts_are_sliced_out():
  assert slices_of_experts(tiny.program_of(MOE_DISPATCH='dense')) > 0
  assert slices_of_experts(tiny.program_of(MOE_DISPATCH='ring')) == 0


def test_a_weight_that_is_changed_is_no_longer_read_from_its_stack():
  stack = jnp.ones((2, 3))
  weight = Stored(stack[0], ((),), ((),)).found_in(InStack(stack, 0))
  assert weight.in_stack is not None and weight.replace(value=2 * weight.value).in_stack is None
