import functools

import fiddle as fdl
import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest

from paxml_moe.kernels.attention import selection
from paxml_moe.kernels.attention.blocks import BlockKeys
from paxml_moe.layers.attention.block_indexer import BlockIndexer
from paxml_moe.layers.attention.compressed import CompressedAttention
from paxml_moe.layers.attention.compressor import Compressor
from paxml_moe.layers.attention.grouped_query import GroupedQueryAttention
from paxml_moe.layers.attention.indexer import Indexer
from paxml_moe.layers.attention.latent import LatentAttention
from paxml_moe.layers.attention.rope import Rope
from paxml_moe.layers.attention.sparse import Index, SparseAttention
from paxml_moe.model.blueprint import flatten
from tests.layers.harness import (
  assert_close,
  context,
  decoded,
  on_mesh,
  random_weights,
  with_gradients,
)

DOCUMENTS = [[13, 2, 7], [5, 17], [22], [1, 14, 4]]  # The last row ends in padding.
LENGTH = 22
CTX = context(
  [
    np.pad(np.repeat(np.arange(len(row)) + 1, row), (0, LENGTH - sum(row))).tolist()
    for row in DOCUMENTS
  ]
)
X = np.random.default_rng(0).normal(size=(len(DOCUMENTS), LENGTH, 16)).astype(np.float32)
KINDS = ['latent', 'compressed', 'blocks']


def make(kind, block_size=None, loss_weight=0.5):
  rope = fdl.Config(Rope, theta=50.0, pairing='adjacent', rotated_dims=4, side='last')
  indexer = fdl.Config(Indexer, 6, 8, top_k=3, rope_tpl=rope, loss_weight=loss_weight)
  core = fdl.Config(SparseAttention, block_size=block_size)
  if kind == 'latent':
    return LatentAttention(4, 12, 10, 6, 4, 5, rope, indexer_tpl=indexer, core_tpl=core)
  if kind == 'blocks':
    fdl.update_callable(indexer, BlockIndexer)
    indexer.top_k, indexer.block_tokens = 2, 3
    return GroupedQueryAttention(4, 2, 6, rope_tpl=rope, indexer_tpl=indexer, core_tpl=core)
  indexer.compressor_tpl = compressor = fdl.Config(Compressor, 3, rope, overlap=True)
  core.window, core.use_sinks = 4, True
  return CompressedAttention(4, 10, 12, 2, 7, rope, compressor, indexer, core_tpl=core)


@functools.cache
def weights(kind):
  return random_weights(make(kind), X, CTX)


def run(layer, params, x, ctx):
  """The result on real tokens, and the indexer's loss."""
  y, written = layer.apply({'params': params}, x, ctx, mutable=['aux_losses'])
  return y * ctx.token_mask[..., None], written['aux_losses']['core']['indexer_loss'].total


def with_loss(layer):
  """The layer's result, whose gradient has that of the indexer's loss added."""

  @jax.custom_vjp
  def join(y, loss):
    return y

  join.defvjp(lambda y, loss: (y, None), lambda _, dy: (dy, jnp.float32(1)))
  return lambda params, x, ctx: join(*run(layer, params, x, ctx))


@functools.cache
def in_one_block(kind):
  return jax.device_get(with_gradients(with_loss(make(kind)))(weights(kind), X, CTX))


def test_the_best_are_kept_and_the_earliest_win_ties():
  rng = np.random.default_rng(0)
  scores = rng.choice(np.float32([-3e9, -1.5, -0.0, 0.0, 1e-20, 2, 2.0000002]), (200, 12))
  visible = rng.random(scores.shape) < 0.6
  places = np.argsort(np.argsort(np.where(visible, -scores, np.inf), kind='stable'))
  kept = jax.jit(selection.keep_best, static_argnums=2)(scores, visible, 5)
  np.testing.assert_array_equal(kept, visible & (places < 5))


def test_the_core_and_its_loss_match_the_plain_formula():
  rng = np.random.default_rng(0)
  shapes = [(4, 6), (4, 6), (4, 5), (8, 3), (8,), (3,)]
  inputs = [rng.normal(size=(4, LENGTH, *shape)).astype(np.float32) for shape in shapes]
  sinks = {'sinks': rng.normal(size=4).astype(np.float32)}
  same = CTX.segment_ids[:, :, None] == CTX.segment_ids[:, None]
  visible = same & np.tri(LENGTH, dtype=bool)

  def plain(params, inputs):
    query, key, value, *index = inputs
    scores = jnp.einsum('btn,btns->bts', index[1], jax.nn.relu(index[0] @ index[2].mT[:, None]))
    order = jnp.argsort(jnp.where(visible, -scores, np.inf))
    kept = visible & (jnp.argsort(order) < 4)
    shares = jnp.exp(jnp.einsum('btnh,bsnh->btns', query, key) * 0.3) * kept[:, :, None]
    shares /= shares.sum(-1, keepdims=True) + jnp.exp(params['sinks'])[:, None]
    target = jax.lax.stop_gradient(shares.sum(2) / shares.sum((2, 3))[..., None])
    ratio = jnp.where(kept, target, 1) / jnp.where(kept, jax.nn.softmax(scores, where=kept), 1)
    loss = 0.5 * ((target * jnp.log(ratio)).sum(-1) * CTX.token_mask).sum()
    return jnp.einsum('btns,bsnv->btnv', shares, value), loss

  def ours(params, inputs):
    core = SparseAttention(scale=0.3, use_sinks=True, block_size=12)
    arguments = (*inputs[:3], CTX, Index(*inputs[3:], top_k=4, loss_weight=0.5))
    y, written = core.apply({'params': params}, *arguments, mutable=['aux_losses'])
    return y, written['aux_losses']['indexer_loss'].total

  def outcome(f):
    results, pull_back = jax.vjp(f, sinks, inputs)
    return results, pull_back((jnp.cos(results[0]), jnp.float32(1)))

  assert_close(*(jax.jit(functools.partial(outcome, f))() for f in (ours, plain)))


def test_an_index_over_blocks_and_its_loss_match_a_loop_over_the_queries():
  rng, size, top_k = np.random.default_rng(0), 3, 2
  shapes = [(1, 6), (1, 6), (1, 5), (8, 3), (8,), (3,)]
  arrays = [rng.normal(size=(4, LENGTH, *shape)).astype(np.float32) for shape in shapes]
  query, key, value, index_query, gains, index_key = arrays
  blocks = BlockKeys(index_key, (CTX.positions + 1) % size == 0, size)
  index = Index(index_query, gains, blocks, top_k=top_k, loss_weight=1.0)
  core = functools.partial(SparseAttention(scale=1.0, block_size=12).apply, mutable=['aux_losses'])
  y, written = jax.jit(core)({}, query, key, value, CTX, index)

  loss, blind_to_itself = 0, 0
  for row, place in np.argwhere(CTX.token_mask):
    tokens = np.arange(place - CTX.positions[row, place], place + 1)
    whole, rest = np.split(tokens, [len(tokens) // size * size])
    whole = whole.reshape(-1, size)
    matches = index_query[row, place] @ index_key[row, whole[:, -1]].T
    scores = gains[row, place] @ np.maximum(matches, 0)
    best = np.argsort(-scores, kind='stable')[:top_k]
    seen = np.concatenate([whole[best].ravel(), rest])
    shares = np.exp(key[row, seen, 0] @ query[row, place, 0])
    expected = shares @ value[row, seen, 0] / shares.sum()
    np.testing.assert_allclose(y[row, place, 0], expected, atol=1e-5)
    blind_to_itself += place not in seen
    if len(best):
      target, guess = shares[: best.size * size].reshape(-1, size).sum(1), np.exp(scores[best])
      target, guess = target / target.sum(), guess / guess.sum()
      loss += target @ np.log(target / guess)
  assert blind_to_itself
  assert written['aux_losses']['indexer_loss'].total == pytest.approx(loss, rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize('kind', KINDS)
def test_packed_rows_give_what_each_document_gives_alone(kind):
  documents = [
    (row, number + 1) for row, sizes in enumerate(DOCUMENTS) for number in range(len(sizes))
  ]
  places = [CTX.segment_ids[row] == segment for row, segment in documents]

  def alone(x):
    pieces = [x[row][place] for (row, _), place in zip(documents, places, strict=True)]
    return np.stack([np.pad(piece, [(0, LENGTH - len(piece)), (0, 0)]) for piece in pieces])

  ctx = context([np.arange(LENGTH) < place.sum() for place in places])
  y, _ = jax.jit(functools.partial(run, make(kind)))(weights(kind), alone(X), ctx)
  assert_close(alone(in_one_block(kind)[0]), y)


@pytest.mark.parametrize(
  ('kind', 'mode', 'mesh'),
  [
    ('compressed', 'explicit', {'data': 2, 'context': 2, 'tensor': 2}),
    pytest.param('compressed', 'explicit', {'fsdp': 2, 'tensor': 4}, marks=pytest.mark.slow),
    pytest.param('compressed', 'auto', {'context': 2, 'tensor': 4}, marks=pytest.mark.slow),
    pytest.param('latent', 'auto', {'data': 2, 'context': 2, 'tensor': 2}, marks=pytest.mark.slow),
    pytest.param('latent', 'explicit', {'context': 2, 'tensor': 4}, marks=pytest.mark.slow),
    pytest.param('blocks', 'explicit', {'context': 2, 'tensor': 4}, marks=pytest.mark.slow),
  ],
)
def test_blocks_of_queries_on_a_mesh_change_nothing(kind, mode, mesh):
  layer = with_loss(make(kind, block_size=6))
  assert_close(on_mesh(mode, mesh, layer, weights(kind), X, CTX), in_one_block(kind))


@pytest.mark.slow
@pytest.mark.parametrize('kind', KINDS)
def test_cached_decoding_equals_a_full_pass(kind):
  layer, prompt = make(kind), 8
  whole = context([[0] * padding + [1] * (LENGTH - padding) for padding in (0, 1, 5, 7)])

  def step(cache, x, ctx):
    y, written = layer.apply({'params': weights(kind), 'cache': cache}, x, ctx, mutable=['cache'])
    return y, written['cache']

  expected, _ = jax.jit(functools.partial(run, layer))(weights(kind), X, whole)
  assert_close(decoded(step, X, whole, prompt) * whole.token_mask[..., None], expected)


@pytest.mark.parametrize('kind', KINDS)
def test_the_indexers_loss_trains_the_indexer_and_nothing_else(kind):
  gradient = jax.jit(jax.grad(lambda *inputs: run(make(kind), *inputs, CTX)[1], (0, 1)))
  by_params, by_x = jax.device_get(gradient(weights(kind), X))
  moved = {path for path, value in flatten(by_params).items() if value.any()}
  assert moved == {path for path in flatten(by_params) if path.startswith('indexer.')}
  assert not by_x.any()


def facts(layer, x=X, ctx=CTX):
  return flatten(jax.eval_shape(lambda: layer.init(jax.random.key(0), x, ctx))['facts'])


@pytest.mark.parametrize('kind', KINDS)
def test_an_indexer_with_no_loss_is_frozen(kind):
  found = facts(make(kind, loss_weight=0))
  frozen = {path for path, fact in found.items() if getattr(fact, 'role', None) == 'frozen'}
  assert frozen == {path for path in flatten(weights(kind)) if path.startswith('indexer.')}


def test_flops_count_only_the_pairs_that_the_masks_leave():
  tokens = sum(min(place + 1, 4) for place in range(LENGTH))
  entries = [(place + 1) // 3 for place in range(LENGTH)]
  attended = tokens + sum(min(count, 3) for count in entries)
  per_row = 2 * 4 * attended * (10 + 10) + 2 * 6 * 8 * sum(entries)
  assert facts(make('compressed'))['core._flops'].count == len(X) * per_row


def test_flops_count_the_tokens_of_the_kept_blocks_and_of_the_incomplete_one():
  attended = sum(min(seen // 3, 2) * 3 + seen % 3 for seen in range(1, LENGTH + 1))
  scored = sum(seen // 3 for seen in range(1, LENGTH + 1))
  per_row = 2 * 4 * attended * (6 + 6) + 2 * 6 * 8 * scored
  assert facts(make('blocks'))['core._flops'].count == len(X) * per_row


@pytest.mark.parametrize('kind', KINDS)
def test_no_array_grows_with_the_square_of_the_length(kind):
  length = 8192
  x, ctx = np.zeros((1, length, 16), np.float32), context(np.ones((1, length)))

  def largest(jaxpr):
    sizes = [getattr(var.aval, 'size', 0) for eqn in jaxpr.eqns for var in eqn.outvars]
    return max(*sizes, *map(largest, jax.extend.core.subjaxprs(jaxpr)), 0, 0)

  traced = jax.make_jaxpr(with_gradients(with_loss(make(kind))))(weights(kind), x, ctx)
  assert 128 * length < largest(traced.jaxpr) <= 6 * 128 * length


@pytest.mark.slow
@pytest.mark.parametrize('kind', KINDS)
def test_bfloat16_stays_near_float32(kind, monkeypatch):
  if kind == 'blocks':  # With so few keys, one that rounding takes across ReLU's kink dominates.
    monkeypatch.setattr(jax.nn, 'relu', jax.nn.softplus)
  layer = make(kind, block_size=8)
  layer.indexer_tpl.top_k = LENGTH  # Rounding would change a choice.
  exact, rounded = (
    with_gradients(with_loss(layer))(weights(kind), X.astype(dtype), CTX)
    for dtype in (np.float32, jnp.bfloat16)
  )
  assert rounded[0].dtype == jnp.bfloat16
  assert_close(rounded, exact, tolerance=0.15)
