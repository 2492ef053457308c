"""Gated DeltaNet against its recurrence, run token by token on each document alone."""

import contextlib
import functools
import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from paxml_moe.errors import UserError
from paxml_moe.kernels import backend
from paxml_moe.layers.recurrent.gated_delta_net import GatedDeltaNet
from paxml_moe.sharding.axes import keep_unsharded
from tests.layers import harness

LAYER = GatedDeltaNet(
  num_key_heads=2, num_value_heads=4, key_dims=6, value_dims=5, conv_width=4, chunk_size=5
)
SEGMENTS = np.array([[1] * 13 + [2] * 2 + [3] * 7 + [0] * 2, [0] * 3 + [1] * 21])
CTX = harness.context(SEGMENTS)
X = np.random.default_rng(0).normal(size=(*SEGMENTS.shape, 8)).astype(np.float32)


@functools.cache
def slowly_forgetting_weights():
  params = harness.random_weights(LAYER, X, CTX)
  return {**params, 'decay_log_rate': params['decay_log_rate'] - 3}


def apply(params, x, ctx, layer=LAYER):
  return layer.apply({'params': params}, x, ctx) * ctx.token_mask[..., None]


def by_recurrence(params, x, ctx):
  def project(name, token):
    return jnp.tensordot(token, params[name]['kernel'], 1)

  def step(carry, inputs):
    token, position = inputs
    state, window = jax.tree.map(lambda kept: kept * (position > 0), carry)
    window = jnp.vstack([window[1:], token])
    query, key, value = (
      jax.nn.silu((project(name, window) * params[f'{name}_conv']).sum(0))
      for name in ('query', 'key', 'value')
    )
    query, key = (
      jnp.repeat(h / jnp.sqrt((h**2).sum(-1, keepdims=True) + 1e-6), 2, 0) for h in (query, key)
    )
    pace = jax.nn.softplus(project('decay', token) + params['decay_bias'])
    state *= jnp.exp(-jnp.exp(params['decay_log_rate']) * pace)[:, None, None]
    error = value - jnp.einsum('hkv,hk->hv', state, key)
    state += jnp.einsum('h,hk,hv->hkv', jax.nn.sigmoid(project('beta', token)), key, error)
    read = jnp.einsum('hkv,hk->hv', state, query) / np.sqrt(6)
    read *= params['output_norm']['gain'] / jnp.sqrt((read**2).mean(-1, keepdims=True) + 1e-6)
    gated = read * jax.nn.silu(project('gate', token))
    return (state, window), jnp.tensordot(gated, params['output']['kernel'], 2)

  empty = jnp.zeros((4, 6, 5)), jnp.zeros((4, 8))
  y = jax.vmap(lambda *row: jax.lax.scan(step, empty, row)[1])(x, ctx.positions)
  return y * ctx.token_mask[..., None]


ours = harness.with_gradients(apply)
expected = harness.with_gradients(by_recurrence)


@pytest.mark.parametrize('name', ['cpu', 'gpu'])
def test_result_and_gradients_follow_the_recurrence(name):
  arguments = slowly_forgetting_weights(), X, CTX
  with backend.use(backend.Backend(name)):
    got = ours(*arguments)
  harness.assert_close(got, expected(*arguments))


def test_a_mix_of_strong_and_weak_decays_loses_no_precision():
  params = {**slowly_forgetting_weights(), 'decay_log_rate': np.float32([3, 6, 9, 12])}
  params['decay'] = {'kernel': 10 * params['decay']['kernel']}
  harness.assert_close(ours(params, X, CTX), expected(params, X, CTX))


def test_a_long_chunk_of_one_repeated_key_stays_accurate():
  params = {**slowly_forgetting_weights(), 'decay_log_rate': np.full(4, -20, np.float32)}
  params['beta'] = {'kernel': np.ones((8, 4), np.float32)}
  arguments = params, np.ones((1, 64, 8), np.float32), harness.context(np.ones((1, 64), int))
  y = jax.jit(functools.partial(apply, layer=LAYER.clone(chunk_size=64)))(*arguments)
  harness.assert_close(y, jax.jit(by_recurrence)(*arguments))


def test_editing_a_document_leaves_the_others_exactly_as_they_were():
  edited = np.where(np.isin(SEGMENTS, (0, 2))[..., None], -3 * X, X)
  before, after = (ours(slowly_forgetting_weights(), x, CTX)[0] for x in (X, edited))
  np.testing.assert_array_equal((before != after).any(-1), SEGMENTS == 2)


@pytest.mark.parametrize(
  'mesh', [{}, pytest.param({'context': 2, 'tensor': 4}, marks=pytest.mark.slow)], ids=str
)
def test_decoding_continues_the_prompt(mesh):
  ctx = harness.context([[0] * 8 + [1] * 16, [1] * 24])

  @jax.jit
  def decode(cache, x, part):
    variables = {'params': slowly_forgetting_weights(), **cache}
    with keep_unsharded('length') if cache else contextlib.nullcontext():
      return LAYER.apply(variables, x, part.replace(cache_size=24), mutable=['cache'])

  cache, pieces = {}, []
  for span in (np.s_[:, :10], *(np.s_[:, t : t + 1] for t in range(10, 24))):
    with harness.set_mesh('explicit', mesh):
      y, cache = decode(cache, *jax.tree.map(operator.itemgetter(span), (X, ctx)))
    pieces.append(y)
  decoded = np.concatenate(pieces, 1) * ctx.token_mask[..., None]
  harness.assert_close(decoded, expected(slowly_forgetting_weights(), X, ctx)[0])


def test_bfloat16_stays_near_float32():
  y = jax.jit(apply)(slowly_forgetting_weights(), X.astype(jnp.bfloat16), CTX)
  assert y.dtype == jnp.bfloat16
  harness.assert_close(y, expected(slowly_forgetting_weights(), X, CTX)[0], tolerance=0.05)


@pytest.mark.parametrize(
  ('mode', 'mesh'),
  [
    ('explicit', {'context': 2, 'tensor': 4}),  # More shards than key heads.
    ('auto', {'data': 2, 'context': 2, 'tensor': 2}),
    pytest.param('auto', {'context': 2, 'tensor': 4}, marks=pytest.mark.slow),
    pytest.param('explicit', {'data': 2, 'context': 2, 'tensor': 2}, marks=pytest.mark.slow),
    pytest.param('explicit', {'fsdp': 2, 'tensor': 4}, marks=pytest.mark.slow),
    pytest.param('explicit', {'expert': 2, 'context': 4}, marks=pytest.mark.slow),
  ],
  ids=str,
)
def test_the_mesh_changes_neither_result_nor_gradients(mode, mesh):
  arguments = slowly_forgetting_weights(), X, CTX
  harness.assert_close(harness.on_mesh(mode, mesh, apply, *arguments), expected(*arguments))


@pytest.mark.slow
def test_pieces_of_the_length_may_be_shorter_than_the_convolution():
  arguments = slowly_forgetting_weights(), X[:, :8], harness.context(SEGMENTS[:, :8])
  sharded = harness.on_mesh('explicit', {'context': 8}, apply, *arguments)
  harness.assert_close(sharded, expected(*arguments))


def test_value_heads_must_be_a_multiple_of_key_heads():
  with pytest.raises(UserError, match='3 value heads'):
    LAYER.clone(num_value_heads=3).init(jax.random.key(0), X, CTX)
