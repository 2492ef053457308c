"""Kimi's delta attention and Mamba-2 against their recurrences, run token by token."""

import functools
import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from paxml_moe.kernels import backend
from paxml_moe.layers.recurrent.gated_delta_net import KimiDeltaAttention
from paxml_moe.layers.recurrent.mamba import Mamba2
from tests.layers import harness

SIZES = {'num_key_heads': 2, 'num_value_heads': 4, 'key_dims': 6, 'value_dims': 5, 'conv_width': 4}
LAYERS = {
  'kimi': KimiDeltaAttention(**SIZES, chunk_size=7),
  'mamba': Mamba2(**SIZES, chunk_size=7, min_time_step=0.02, max_time_step=0.3),
}
SEGMENTS = np.array([[1] * 13 + [2] * 2 + [3] * 7 + [0] * 2, [0] * 3 + [1] * 21])
CTX = harness.context(SEGMENTS)
X = np.random.default_rng(0).normal(size=(*SEGMENTS.shape, 8)).astype(np.float32)
each_kind = pytest.mark.parametrize('kind', LAYERS)


@functools.cache
def weights(kind):
  params = harness.random_weights(LAYERS[kind], X, CTX)
  return {**params, 'decay_log_rate': params['decay_log_rate'] - 2}


def apply(kind, params, x, ctx):
  return LAYERS[kind].apply({'params': params}, x, ctx) * ctx.token_mask[..., None]


def rms_normed(x, epsilon):
  return x / jnp.sqrt((x**2).mean(-1, keepdims=True) + epsilon)


def kimi_step(params, project, state, query, key, value, token):
  query, key = (h / jnp.sqrt((h**2).sum(-1, keepdims=True) + 1e-6) for h in (query, key))
  pace = jax.nn.softplus(project('decay', project('decay_down', token)) + params['decay_bias'])
  state *= jnp.exp(-jnp.exp(params['decay_log_rate'])[:, None] * pace)[..., None]
  error = value - jnp.einsum('hkv,hk->hv', state, key)
  state += jnp.einsum('h,hk,hv->hkv', jax.nn.sigmoid(project('beta', token)), key, error)
  read = rms_normed(jnp.einsum('hkv,hk->hv', state, query) / np.sqrt(6), 1e-6)
  gate = jax.nn.sigmoid(project('gate', project('gate_down', token)))
  return state, read * params['output_norm']['gain'] * gate


def mamba_step(params, project, state, query, key, value, token):
  pace = jax.nn.softplus(project('decay', token) + params['decay_bias']).clip(0.02, 0.3)
  state *= jnp.exp(-jnp.exp(params['decay_log_rate']) * pace)[:, None, None]
  state += jnp.einsum('h,hk,hv->hkv', pace, key, value)
  read = jnp.einsum('hkv,hk->hv', state, query) + params['skip'][:, None] * value
  gated = read * jax.nn.silu(project('gate', token))
  return state, rms_normed(gated.reshape(2, 10), 1e-5).reshape(4, 5) * params['norm_gain']


def by_recurrence(kind, params, x, ctx):
  def project(name, token):
    return jnp.tensordot(token, params[name]['kernel'], 1)

  def convolved(name, window):
    mixed = (project(name, window) * params[f'{name}_conv']).sum(0)
    return jax.nn.silu(mixed + params.get(f'{name}_conv_bias', 0))

  def step(carry, inputs):
    token, position = inputs
    state, window = jax.tree.map(lambda kept: kept * (position > 0), carry)
    window = jnp.vstack([window[1:], token])
    query, key = (jnp.repeat(convolved(name, window), 2, 0) for name in ('query', 'key'))
    advance = {'kimi': kimi_step, 'mamba': mamba_step}[kind]
    state, y = advance(params, project, state, query, key, convolved('value', window), token)
    return (state, window), jnp.tensordot(y, params['output']['kernel'], 2)

  empty = jnp.zeros((4, 6, 5)), jnp.zeros((4, 8))
  y = jax.vmap(lambda *row: jax.lax.scan(step, empty, row)[1])(x, ctx.positions)
  return y * ctx.token_mask[..., None]


ours, expected = (
  {kind: harness.with_gradients(functools.partial(function, kind)) for kind in LAYERS}
  for function in (apply, by_recurrence)
)


@each_kind
@pytest.mark.parametrize('name', ['cpu', pytest.param('gpu', marks=pytest.mark.slow)])
def test_result_and_gradients_follow_the_recurrence(kind, name):
  with backend.use(backend.Backend(name)):
    got = ours[kind](weights(kind), X, CTX)
  harness.assert_close(got, expected[kind](weights(kind), X, CTX))


def test_channels_that_decay_fast_beside_slow_ones_neither_overflow_nor_lose_precision():
  params = {**weights('kimi'), 'decay_log_rate': np.float32([0, 3, 6, 9])}
  params['decay_bias'] = np.float32([[-12, -8, -4, 0, 4, 8]] * 4)
  harness.assert_close(ours['kimi'](params, X, CTX), expected['kimi'](params, X, CTX))


@each_kind
def test_editing_a_document_leaves_the_others_exactly_as_they_were(kind):
  edited = np.where(np.isin(SEGMENTS, (0, 2))[..., None], -3 * X, X)
  before, after = (ours[kind](weights(kind), x, CTX)[0] for x in (X, edited))
  np.testing.assert_array_equal((before != after).any(-1), SEGMENTS == 2)


@each_kind
def test_decoding_continues_the_prompt(kind):
  ctx = harness.context([[0] * 8 + [1] * 16, [1] * 24])

  @jax.jit
  def decode(cache, x, part):
    variables = {'params': weights(kind), **cache}
    return LAYERS[kind].apply(variables, x, part.replace(cache_size=24), mutable=['cache'])

  cache, pieces = {}, []
  for span in (np.s_[:, :10], *(np.s_[:, t : t + 1] for t in range(10, 24))):
    y, cache = decode(cache, *jax.tree.map(operator.itemgetter(span), (X, ctx)))
    pieces.append(y)
  decoded = np.concatenate(pieces, 1) * ctx.token_mask[..., None]
  harness.assert_close(decoded, expected[kind](weights(kind), X, ctx)[0])


@pytest.mark.slow
@each_kind
@pytest.mark.parametrize(
  ('mode', 'mesh'),
  [('explicit', {'context': 2, 'tensor': 4}), ('auto', {'data': 2, 'context': 2, 'tensor': 2})],
  ids=str,
)
def test_the_mesh_changes_neither_result_nor_gradients(kind, mode, mesh):
  sharded = harness.on_mesh(mode, mesh, functools.partial(apply, kind), weights(kind), X, CTX)
  harness.assert_close(sharded, expected[kind](weights(kind), X, CTX))
