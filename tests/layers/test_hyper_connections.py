"""mHC against its formulas, written for one token at a time."""

import itertools

import fiddle as fdl
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from paxml_moe.base_layer import Layer
from paxml_moe.errors import UserError
from paxml_moe.layers import hyper_connections as mhc
from paxml_moe.layers.combinators import FixedScale
from tests.layers import harness
from tests.layers.mhc_model import Model

RATE, DIMS, EPSILON = 3, 8, 1e-6
CTX = harness.context([[1, 1, 2, 0], [1, 1, 1, 1]])
VALUES = np.random.default_rng(0).normal(size=(RATE, 2, 4, DIMS)).astype(np.float32)
STREAMS = mhc.ExpandStreams(RATE).apply({}, VALUES[0]).replace(values=tuple(VALUES))


def sinkhorn(logits):
  def normalize(matrix, axis):
    return matrix / (matrix.sum(axis, keepdims=True) + EPSILON)

  first = normalize(jax.nn.softmax(logits.reshape(RATE, RATE)) + EPSILON, 0)
  return jax.lax.fori_loop(0, 19, lambda _, matrix: normalize(normalize(matrix, 1), 0), first)


def lite(logits):
  matrices = [np.equal.outer(order, range(RATE)) for order in itertools.permutations(range(RATE))]
  return jnp.tensordot(jax.nn.softmax(logits), np.float32(matrices), 1)


def logits_by_formula(params, x):
  normed = params.get('gain', 1) * x.ravel() / jnp.sqrt((x**2).mean() + 1e-6)
  which_map = np.minimum(np.arange(len(params['bias'])) // RATE, 2)
  return params['scale'][which_map] * (params['kernel'] @ normed) + params['bias']


def model_by_formula(mixing):
  def block(x, params):
    pre, post, rest = jnp.split(logits_by_formula(params['mixer_residual'], x), [RATE, 2 * RATE])
    y = (jax.nn.sigmoid(pre) + EPSILON) @ x @ params['mixer']['linear']['kernel']
    return mixing(rest).T @ x + jnp.outer(2 * jax.nn.sigmoid(post), y), None

  def token(params, embedding):
    x, _ = jax.lax.scan(block, jnp.tile(embedding, (RATE, 1)), params['stack']['block_0'])
    return (jax.nn.sigmoid(logits_by_formula(params['reduce'], x)) + EPSILON) @ x

  return harness.with_gradients(
    lambda params, x, ctx: jax.vmap(jax.vmap(token, (None, 0)), (None, 0))(params, x)
  )


FORMULAS = {'sinkhorn': model_by_formula(sinkhorn), 'lite': model_by_formula(lite)}


@pytest.mark.parametrize(
  ('mixing', 'mode', 'mesh'),
  [
    ('sinkhorn', 'explicit', {'fsdp': 2, 'context': 2, 'tensor': 2}),
    ('lite', 'auto', {'data': 2, 'context': 2}),
    pytest.param('sinkhorn', 'auto', {'expert': 2, 'context': 2}, marks=pytest.mark.slow),
    pytest.param('lite', 'explicit', {'data': 2, 'context': 2}, marks=pytest.mark.slow),
  ],
  ids=str,
)
def test_a_sharded_stack_follows_the_formulas(mixing, mode, mesh):
  model = Model(fdl.Config(mhc.MIXINGS[mixing]), RATE, DIMS)
  arguments = harness.random_weights(model, VALUES[0], CTX), VALUES[0], CTX
  ours = harness.on_mesh(mode, mesh, model.run, *arguments)
  harness.assert_close(ours, FORMULAS[mixing](*arguments))


@pytest.mark.parametrize('spread', [1, 30])  # At 30, most entries are at the floor of EPSILON.
@pytest.mark.parametrize('jacobian', [jax.jacfwd, jax.jacrev])
def test_sinkhorn_has_the_derivatives_of_its_formula(jacobian, spread):
  logits = spread * np.random.default_rng(3).normal(size=(16, RATE * RATE)).astype(np.float32)

  def ours(logits):
    return mhc.Sinkhorn().apply({}, logits[:, None, None], RATE)[..., 0, 0]

  def with_derivatives(f):
    return jax.jit(jax.vmap(lambda logits: (f(logits), jacobian(f)(logits))))(logits)

  harness.assert_close(with_derivatives(ours), with_derivatives(sinkhorn))


def test_the_backward_pass_keeps_each_stream_once():
  layer = mhc.HyperConnection()
  params = {'params': harness.random_weights(layer, STREAMS, jnp.negative, CTX)}

  def pullback(values):
    return jax.vjp(
      lambda params, values: layer.apply(params, STREAMS.replace(values=values), jnp.negative, CTX),
      params,
      values,
    )[1]

  kept = jax.tree.leaves(jax.eval_shape(pullback, STREAMS.values))
  assert sum(one.shape == VALUES[0].shape for one in kept) == RATE + 1  # And the branch's output.


class Given(Layer):
  """Mixes every token by the same matrix."""

  matrix: tuple

  def num_logits(self, rate):
    return 1

  def __call__(self, logits, rate):
    return np.float32(self.matrix)[..., None, None] * jnp.ones_like(logits)


def mix_only(layer, streams, **params):
  params = {**harness.random_weights(layer, streams, jnp.zeros_like, CTX), **params}
  return jax.jit(lambda: layer.apply({'params': params}, streams, jnp.zeros_like, CTX))()


def test_a_cyclic_matrix_sends_each_stream_to_its_column():
  cycle = np.roll(np.eye(RATE, dtype=np.float32), 1, axis=1)  # R[i, i + 1] = 1
  bias = np.concatenate([np.zeros(2 * RATE, np.float32), 30 * cycle.ravel()])
  mixed = mix_only(mhc.HyperConnection(), STREAMS, bias=bias, scale=np.zeros(3, np.float32))
  harness.assert_close(np.stack(mixed.values), np.roll(VALUES, 1, axis=0))


def test_gains_are_those_of_the_composed_matrices_on_real_tokens():
  first, second = np.random.default_rng(2).normal(size=(2, RATE, RATE))
  streams = STREAMS.replace(composed=STREAMS.composed * np.where(CTX.token_mask, 1, 100))
  for matrix in (first, second):
    streams = mix_only(mhc.HyperConnection(mixing_tpl=Given(matrix)), streams)
  total, written = mhc.SumStreams().apply({}, streams, CTX, mutable=['summaries'])

  forward = second.T @ first.T
  harness.assert_close(total, np.tensordot(forward, VALUES, 1).sum(0))
  harness.assert_close(
    {name: gain.compute() for name, gain in written['summaries'].items()},
    {
      'mhc_gain_forward': np.linalg.norm(forward, np.inf),
      'mhc_gain_backward': np.linalg.norm(forward.T, np.inf),
    },
  )


def test_a_wrapper_has_the_published_number_of_parameters():
  streams = jax.eval_shape(mhc.ExpandStreams(4).apply, {}, np.zeros((2, 4, 1024), np.float32))
  layer = mhc.HyperConnection()
  shapes = jax.eval_shape(lambda x: layer.init(jax.random.key(0), x, jnp.sin, CTX), streams)
  in_twelve_wrappers = 428_491_924 - 427_262_800
  assert 12 * sum(leaf.size for leaf in jax.tree.leaves(shapes['params'])) == in_twelve_wrappers


def test_a_block_output_scale_reaches_every_stream():
  scaled = FixedScale().apply({'params': {'scale': np.float32([2])}}, STREAMS)
  np.testing.assert_array_equal(scaled.values, 2 * VALUES)


def test_a_model_that_does_not_expand_its_streams_is_told_to():
  with pytest.raises(UserError, match='ExpandStreams'):
    mhc.HyperConnection().init(jax.random.key(0), VALUES[0], jnp.sin, CTX)


@pytest.mark.slow
def test_connection_and_reduction_match_transformers():
  import torch
  from transformers.models.deepseek_v4 import modeling_deepseek_v4 as v4

  config = v4.DeepseekV4Config(
    hidden_size=DIMS, hc_mult=RATE, hc_sinkhorn_iters=3, hc_eps=0.01, rms_norm_eps=0.1
  )
  settings = {'use_gain': False, 'norm_epsilon': 0.1, 'epsilon': 0.01}
  x = torch.tensor(VALUES).permute(1, 2, 0, 3).contiguous()

  def both(layer, module, prefix, *arguments):
    params = harness.random_weights(layer, *arguments)
    names = {'fn': 'kernel', 'base': 'bias', 'scale': 'scale'}
    module.load_state_dict({prefix + hf: torch.tensor(params[ours]) for hf, ours in names.items()})
    with torch.no_grad():
      return layer.apply({'params': params}, *arguments), module(x)

  connection = mhc.HyperConnection(mixing_tpl=fdl.Config(mhc.Sinkhorn, 3, 0.01), **settings)
  ours, (post, matrix, read) = both(
    connection, v4.DeepseekV4HyperConnection(config), '', STREAMS, jnp.sin, CTX
  )
  theirs = matrix.mT @ x + post[..., None] * read.sin()[:, :, None]
  harness.assert_close(np.stack(ours.values, 2), theirs.numpy(), tolerance=1e-5)

  reduction = mhc.WeightedStreams(**settings)
  ours, theirs = both(reduction, v4.DeepseekV4HyperHead(config), 'hc_', STREAMS, CTX)
  harness.assert_close(ours, theirs.numpy(), tolerance=1e-5)
