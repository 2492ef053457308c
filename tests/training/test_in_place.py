"""On one CPU device, the experts read their matrices from the stack of layers, with no copy."""

import re

import jax.numpy as jnp
import pytest

from paxml_moe.sharding import Stored
from paxml_moe.sharding.storage import InStack
from tests import tiny


def slices_of_experts(program):
  """How often the compiled step takes one layer's matrices out of a stack."""
  step = program.train_step.lower(program.abstract_state, program.abstract_batch()).compile()
  return len(re.findall(r'f32\[1,8,16,8\]\S* dynamic-slice\(', step.as_text()))


@pytest.mark.parametrize('policy', ['save_everything', 'save_nothing'])
def test_the_gradients_are_those_of_the_dense_dispatch(policy):
  _, expected, _ = tiny.one_step(tiny.program_of(MOE_DISPATCH='dense'))
  _, gradients, _ = tiny.one_step(tiny.program_of(MOE_DISPATCH='ring', CHECKPOINT_POLICY=policy))
  tiny.assert_same_gradients(gradients, expected)


def test_no_layers_experts_are_sliced_out():
  assert slices_of_experts(tiny.program_of(MOE_DISPATCH='dense')) > 0
  assert slices_of_experts(tiny.program_of(MOE_DISPATCH='ring')) == 0


def test_a_weight_that_is_changed_is_no_longer_read_from_its_stack():
  stack = jnp.ones((2, 3))
  weight = Stored(stack[0], ((),), ((),)).found_in(InStack(stack, 0))
  assert weight.in_stack is not None and weight.replace(value=2 * weight.value).in_stack is None
