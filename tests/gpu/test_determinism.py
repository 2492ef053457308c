"""No program that a GPU runs adds floats in an order that can vary, and that costs little."""

import jax.numpy as jnp
import pytest

from paxml_moe.compilation import hlo_text
from paxml_moe.compilation.step import compile_step
from tests.compilers import needs_gpu_compiler
from tests.gpu.programs import PLAIN, program_of

pytestmark = needs_gpu_compiler
SMALL = {'TOPOLOGY': 'h100-1', 'NUM_LAYERS': 1, 'FFN_PATTERN': ['moe']} | PLAIN


def instructions(text, opcode):
  parts = hlo_text.parse(text).computations.values()
  return [one for part in parts for one in part.instructions.values() if one.opcode == opcode]


def racing_scatters(text):
  floats = (one for one in instructions(text, 'scatter') if 'f' in one.arrays[0].dtype)
  return [one.scope for one in floats if 'unique_indices=true' not in one.attributes]


@pytest.mark.parametrize(
  ('flags', 'races'), [({}, False), ({'xla_gpu_exclude_nondeterministic_ops': None}, True)]
)
def test_any_function_of_a_program_is_deterministic_unless_the_user_opts_out(flags, races):
  """Evaluation, scoring and sampling are all compiled by `Program.jit`."""
  program = program_of('Quickstart', **SMALL, XLA_FLAGS=flags)
  batch = program.abstract_batch()
  sums = program.jit(lambda ids, values: jnp.zeros(8).at[ids].add(values))
  text = sums.lower(batch.labels, batch.weights).compile().as_text()
  assert bool(racing_scatters(text)) == races


def test_a_training_step_sorts_no_gradient_to_be_deterministic():
  program = program_of('Quickstart', **SMALL)
  text = compile_step(program).hlo
  assert racing_scatters(text) == []
  (router,) = program.blueprint.routers.values()
  scores = program.batch_size * program.seq_len * router.num_experts
  assert max(one.largest_bytes for one in instructions(text, 'sort')) <= 4 * scores
