"""An array that one block hands on reaches later blocks, however the stack runs them."""

import functools

import fiddle as fdl
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn

from paxml_moe.base_layer import Layer
from paxml_moe.errors import UserError
from paxml_moe.layers.attention.block_indexer import BlockIndexer
from paxml_moe.layers.attention.grouped_query import GroupedQueryAttention
from paxml_moe.layers.attention.indexer import Indexer, SharedIndexer
from paxml_moe.layers.attention.latent import LatentAttention
from paxml_moe.layers.attention.rope import Rope
from paxml_moe.layers.attention.sparse import SparseAttention
from paxml_moe.layers.combinators import Parallel
from paxml_moe.layers.stack import Stack, fold_into_stages
from paxml_moe.model.blueprint import flatten
from paxml_moe.sweep.trial import refolded
from paxml_moe.weights import Normal
from tests import tiny
from tests.layers.harness import assert_close, context, on_mesh, random_weights, with_gradients

CTX = context([[1] * 13 + [2] * 9, [1] * 19 + [0] * 3])
X = np.random.default_rng(0).normal(size=(2, 22, 8)).astype(np.float32)
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


class Giver(Layer):
  def handoffs(self, x, ctx):
    return {'note': x}

  @nn.compact
  def __call__(self, x, ctx):
    self.hand_on('note', jnp.sin(x * self.weight('gain', x.shape[-1:], (None,), Normal(1.0))))
    return x / 2


class Taker(Layer):
  @nn.compact
  def __call__(self, x, ctx):
    return x + self.handed('note') * self.weight('gain', x.shape[-1:], (None,), Normal(1.0))


class Undeclared(Giver):
  handoffs = Layer.handoffs


class Narrower(Giver):
  def handoffs(self, x, ctx):
    return {'note': x[..., :1]}


class PerSequence(Giver):
  def handoffs(self, x, ctx):
    return {'note': x[:, 0]}


def stack_of(tpls, **settings):
  return Stack(fold_into_stages(tpls), **settings)


def applied(layer):
  return lambda params, x, ctx: layer.apply({'params': params}, x, ctx.replace(training=True))


@pytest.mark.parametrize('scan', [True, False])
def test_a_layer_gets_the_latest_value_and_sends_its_gradient_back(scan):
  g, t = fdl.Config(Giver), fdl.Config(Taker)
  stack = stack_of([g, *[t, t, g] * 3, t], scan=scan)
  assert [len(stage.block_tpls) * stage.times for stage in stack.stage_tpls] == [9, 2]

  def plain(params, x, ctx):
    for stage, tpl in enumerate(stack.stage_tpls):
      for iteration in range(tpl.times):
        for block, kind in enumerate(tpl.block_tpls):
          gain = params[f'stage_{stage}'][f'block_{block}']['gain'][iteration]
          if kind == g:
            note, x = jnp.sin(x * gain), x / 2
          else:
            x += note * gain
    return x

  params = random_weights(stack, X, CTX)
  assert_close(*(with_gradients(f)(params, X, CTX) for f in (applied(stack), plain)))


@pytest.mark.parametrize(
  ('layers', 'message'),
  [
    ([Taker, Giver], "reads the handoff 'note' before any layer has handed it on"),
    ([Taker], "No layer of this stack declares the handoff 'note'"),
    ([Undeclared], "No layer of this stack declares the handoff 'note'"),
    ([Narrower], r'declared as float32\[2, 22, 1\], not float32\[2, 22, 8\]'),
    ([Giver, Narrower], r'declared as float32\[2, 22, 8\], not float32\[2, 22, 1\]'),
    ([PerSequence], r'must be \[batch, length, ...\]'),
  ],
)
def test_a_mistake_is_reported_as_the_model_is_built(layers, message):
  with pytest.raises(UserError, match=message):
    random_weights(stack_of(list(map(fdl.Config, layers))), X, CTX)


class Noted(tiny.Tiny):
  """Each of two pipeline stages starts with a layer that reads what an earlier one handed on."""

  NUM_LAYERS = 5
  MHC_EXPANSION_RATE = 2
  MHC_MIXING = 'lite'

  def mixer(self, layer):
    return fdl.Config(Taker if layer % 2 else Giver)

  def ffn(self, layer):
    return self.mlp(8)


@functools.cache
def on_one_device():
  program = tiny.program_of(Noted)
  weights = jax.device_get(program.initial_weights())
  return program.blueprint, weights, tiny.one_step(program, weights=weights)[1]


_PIPELINE = {'GRADIENT_ACCUMULATION_STEPS': 2, 'ICI_MESH_SHAPE': {'pipeline': 2, 'context': 2}}


@pytest.mark.slow
@pytest.mark.parametrize(
  'settings',
  [
    _PIPELINE | {'CHECKPOINT_POLICY': 'save_nothing'},
    _PIPELINE | {'PIPELINE_REPEATS': 2, 'SHARD_MODE': 'auto'},
    {'ICI_MESH_SHAPE': {'fsdp': 2, 'tensor': 2}, 'PREFETCH_WEIGHTS': True},
  ],
  ids=['pipeline', 'circular', 'prefetch'],
)
def test_a_mesh_gives_the_gradients_of_one_device(settings):
  plain, weights, expected = on_one_device()
  program = tiny.program_of(Noted, **settings)
  _, found, _ = tiny.one_step(program, weights=refolded(weights, plain, program.blueprint))
  tiny.assert_same_gradients(refolded(found, program.blueprint, plain), expected)


def attention(indexer, tokens_per_key=1, **core):
  rope = fdl.Config(Rope, theta=50.0, rotated_dims=4, side='last')
  if indexer == 'shared':
    indexer = fdl.Config(SharedIndexer, top_k=3, tokens_per_key=tokens_per_key)
  elif indexer == 'own' and tokens_per_key == 1:
    indexer = fdl.Config(Indexer, 6, 8, top_k=3, rope_tpl=rope)
  elif indexer == 'own':
    indexer = fdl.Config(BlockIndexer, 6, 8, top_k=3, rope_tpl=rope, block_tokens=tokens_per_key)
  parts = {
    'rope_tpl': rope,
    'indexer_tpl': indexer,
    'core_tpl': fdl.Config(SparseAttention, **core),
  }
  if tokens_per_key == 1:
    return fdl.Config(LatentAttention, 4, 12, 10, 6, 4, 5, **parts)
  return fdl.Config(GroupedQueryAttention, 4, 2, 6, **parts)


@pytest.mark.parametrize(
  ('mesh', 'window', 'tokens_per_key'),
  [({}, 7, 1), slow({}, None, 1), slow({'context': 2, 'tensor': 2}, 7, 1), slow({}, None, 2)],
  ids=str,
)
def test_a_shared_selection_has_the_keys_that_its_indexer_chose(mesh, window, tokens_per_key):
  """A copy of a layer that reuses its selection on the same input gives the same result."""
  alike = {'window': window, 'tokens_per_key': tokens_per_key}
  core = alike | {'block_size': 5}
  both = {'a': attention('own', shares_selection=True, **core), 'b': attention('shared', **core)}
  stack = stack_of([fdl.Config(Parallel, both)], checkpoint_policy='save_everything')
  alone = stack_of([fdl.Config(Parallel, {'a': attention('own', **alike)})])
  params = random_weights(alone, X, CTX)

  def doubled(params, x, ctx):
    own = params['stage_0']['block_0']['a']
    shared = {name: weights for name, weights in own.items() if name != 'indexer'}
    return applied(stack)({'stage_0': {'block_0': {'a': own, 'b': shared}}}, x, ctx) / 2

  expected = with_gradients(applied(alone))(params, X, CTX)
  run = functools.partial(on_mesh, 'explicit', mesh, doubled) if mesh else with_gradients(doubled)
  assert_close(run(params, X, CTX), expected)


def test_a_shared_selection_of_blocks_counts_the_flops_of_their_tokens():
  both = {'a': attention('own', 2, shares_selection=True), 'b': attention('shared', 2)}
  stack = stack_of([fdl.Config(Parallel, both)])
  facts = flatten(jax.eval_shape(lambda: stack.init(jax.random.key(0), X, CTX))['facts'])
  attended = sum(min(seen // 2, 3) * 2 + seen % 2 for seen in range(1, 23))
  assert facts['stage_0.block_0.b.core._flops'].count == len(X) * 2 * 4 * attended * (6 + 6)


def test_attention_without_an_indexer_has_no_selection_to_share():
  with pytest.raises(UserError, match='Only the selection of an indexer'):
    random_weights(stack_of([attention(None, shares_selection=True)]), X, CTX)
