"""The decoding step on a GPU: its kernel's values, and what the compiler makes of it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from paxml_moe.compilation import hlo, memory_traffic
from paxml_moe.compilation.step import compile_decoding_step
from paxml_moe.kernels import backend, verify
from paxml_moe.kernels.attention.cached import CachedSpec
from tests.compilers import needs_gpu_compiler, needs_tokamax
from tests.gpu.programs import program_of

slow = pytest.mark.slow
GROUPED = CachedSpec('bfloat16', 3, 64, 0, 128, (64, 128), has_sinks=True)
LATENT = CachedSpec('bfloat16', 16, 576, 0, 576, (0, 576), has_sinks=False)
WIDE = CachedSpec('bfloat16', 8, 256, 0, 512, (256, 512), has_sinks=False)


def assert_matches_formula(spec, target):
  if target.interpret and jax.__version_info__ < (0, 12):
    pytest.skip("not run: Mosaic GPU's interpreter needs jax 0.12 for this kernel")
  assert spec.implementation(target).is_tuned
  result = verify.check('cached attention', spec.case(target), target)
  assert result.fault is None and result.max_error < 0.01


@pytest.mark.kernels
@pytest.mark.parametrize('spec', [GROUPED, *(pytest.param(x, marks=slow) for x in (LATENT, WIDE))])
def test_attention_over_a_cache(hopper, spec):
  assert_matches_formula(spec, hopper)


@slow
@pytest.mark.kernels
def test_no_stage_is_loaded_while_the_tensor_cores_read_it(watched):
  assert_matches_formula(GROUPED, watched)


@pytest.mark.kernels
def test_blocks_that_a_sequence_has_not_reached_are_not_read(hopper):
  """If one were read, its NaNs would spread despite their weight of zero."""
  if hopper.interpret and jax.__version_info__ < (0, 12):
    pytest.skip("not run: Mosaic GPU's interpreter needs jax 0.12 for this kernel")
  cache = jnp.full((2, 128, 1, 128), jnp.nan, jnp.bfloat16).at[0, :64].set(1)
  query, filled = jnp.ones((2, 1, 2, 64), jnp.bfloat16), jnp.array([5, 0])
  with backend.use(hopper):
    found = GROUPED.implementation(hopper).code(query, cache, filled, None, (64, 128))
  np.testing.assert_array_equal(np.float32(found[:, 0, 0, 0]), [1, 0])


@needs_gpu_compiler
@needs_tokamax
@pytest.mark.parametrize(
  ('name', 'layers'),
  [
    ('Quickstart', 2),
    *(pytest.param(*case, marks=slow) for case in [('DeepSeekV2Lite', 3), ('Qwen3Next80B', 4)]),
  ],
)
def test_a_step_copies_no_cache_and_no_weights(name, layers):
  sizes = {'NUM_LAYERS': layers, 'GLOBAL_BATCH_SIZE': 64, 'MAX_SEQ_LEN': 2**13}
  sizes |= {'ICI_MESH_SHAPE': {}}
  sizes |= {'DIMS_PER_HEAD': 64} if name == 'Quickstart' else {}
  text = compile_decoding_step(program_of(name, TOPOLOGY='h100-1', **sizes), [0]).hlo
  assert 'cached_attention' in memory_traffic.count(text).kernels
  for step, _, _ in hlo.schedule(text):
    if step.opcode in ('copy', 'copy-start', 'fusion') and step.bytes > 2**26:
      # Besides kernels, only two ops may have a large result: the cache's scatter, and
      # the delta rule's update.
      root = list(step.callees[0].instructions.values())[-1] if step.callees else step
      assert root.opcode in ('scatter', 'custom-call') or (root.opcode, name) == (
        'add',
        'Qwen3Next80B',
      ), step.name
