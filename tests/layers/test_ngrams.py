"""The n-gram embedding, against its formula in Python's integers."""

import functools
import operator

import fiddle as fdl
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from paxml_moe.errors import UserError
from paxml_moe.layers.gated_streams import GatedStreams
from paxml_moe.layers.ngrams import NgramEmbedding, NgramInjection
from tests.layers.harness import (
  assert_close,
  context,
  decoded,
  on_mesh,
  random_weights,
  with_gradients,
)

EOS, LENGTH = 248_044, 16
PRIMES = [[53, 59], [61, 67]]  # Of the bigrams' two heads, and of the trigrams'.
MULTIPLIERS = [23_703_573_157_769, 20_109_073_645_365, 8_052_911_324_071]
SETTINGS = {'longest': 3, 'heads': 2, 'dims': 8, 'min_rows': 50, 'eos_id': EOS}
SETTINGS |= {'vocab_size': 248_320, 'row_multiple': 32}
_RNG = np.random.default_rng(0)
IDS = _RNG.integers(0, 248_320, (4, LENGTH), np.int32)
IDS[0, [5, 9, 10]] = IDS[1, 0] = IDS[2, 8] = IDS[3, [7, 12]] = EOS
CTX = context([[1] * 16, [1] * 6 + [2] * 1 + [3] * 9, [1] * 2 + [2] * 14, [1] * 9 + [2] * 7])
CTX = CTX.replace(token_ids=IDS)
X = _RNG.normal(size=(4, LENGTH, 8)).astype(np.float32)
BUFFERS = {
  'multiplier_words': np.array(MULTIPLIERS, '<i8').view('<i4'),
  'head_sizes': np.int32(PRIMES).ravel(),
  'head_offsets': np.int32([0, 53, 112, 173]),
}


def rows_of(ids, positions):
  """[T, heads]: the table's rows for one sequence."""
  rows = []
  for token, position in zip(ids.tolist(), positions, strict=True):
    if position == 0:
      earlier = [EOS, EOS]
    products = list(map(operator.mul, [token, *earlier], MULTIPLIERS))
    hashes = [functools.reduce(operator.xor, products[:n]) for n in (2, 3)]
    rows.append([one % prime for one, some in zip(hashes, PRIMES, strict=True) for prime in some])
    earlier = [EOS, EOS] if token == EOS else [token, earlier[0]]
  return np.array(rows) + BUFFERS['head_offsets']


def test_ngrams_stop_at_the_start_of_a_document_and_at_an_earlier_eos():
  table = _RNG.normal(size=(256, 2)).astype(np.float32)
  embed = functools.partial(NgramEmbedding(**SETTINGS).apply, dtype=jnp.float32)
  found = jax.jit(embed)({'params': BUFFERS | {'table': table}}, CTX)
  expected = table[np.stack(list(map(rows_of, IDS, CTX.positions)))]
  np.testing.assert_array_equal(found, expected.reshape(4, LENGTH, 8))


LAYER = NgramInjection(fdl.Config(NgramEmbedding, **SETTINGS), conv_width=3, conv_dilation=3)


def streams_of(x):
  return GatedStreams(jnp.stack([x, jnp.sin(x)], 2))


@functools.cache
def weights():
  """All but the hash's constants, which have no gradient."""
  params = random_weights(LAYER, streams_of(X), CTX)
  return params | {'ngrams': {'table': params['ngrams']['table']}}


def apply(params, x, ctx, cache=None):
  variables = {'params': params | {'ngrams': params['ngrams'] | BUFFERS}}
  if cache is None:
    return LAYER.apply(variables, streams_of(x), ctx).as_hidden()
  y, written = LAYER.apply(variables | {'cache': cache}, streams_of(x), ctx, mutable=['cache'])
  return y.as_hidden(), written['cache']


@pytest.mark.slow
@pytest.mark.parametrize(
  ('mode', 'mesh'),
  [
    ('explicit', {'fsdp': 2, 'context': 2, 'tensor': 2}),
    ('explicit', {'context': 8}),  # The convolution reaches over three other shards.
    ('auto', {'data': 2, 'expert': 2, 'context': 2}),
  ],
  ids=str,
)
def test_a_table_that_is_sharded_by_rows_changes_nothing(mode, mesh):
  expected = with_gradients(apply)(weights(), X, CTX)
  assert_close(on_mesh(mode, mesh, apply, weights(), X, CTX), expected)


def test_cached_decoding_equals_a_full_pass():
  """One prompt is shorter than an n-gram, and EOS comes both in prompts and after them."""
  whole = context([[0] * padding + [1] * (LENGTH - padding) for padding in (0, 3, 6, 7)])
  whole = whole.replace(token_ids=IDS)
  found = decoded(lambda cache, x, ctx: apply(weights(), x, ctx, cache), X, whole, prompt=8)
  mask = whole.token_mask[..., None]
  assert_close(found * mask, jax.jit(apply)(weights(), X, whole) * mask)


@pytest.mark.parametrize(
  ('changes', 'message'),
  [
    ({'dims': 6}, '4 n-gram heads do not divide'),
    ({'longest': 1}, 'The longest n-gram'),
    ({'min_rows': 2**30}, 'The number of rows of an n-gram table'),
  ],
)
def test_a_table_that_cannot_be_built_is_refused(changes, message):
  with pytest.raises(UserError, match=message):
    jax.eval_shape(
      lambda: NgramEmbedding(**SETTINGS | changes).init(jax.random.key(0), CTX, jnp.float32)
    )
