"""Runs one layer, f(params, x, ctx), with gradients and on a mesh."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from paxml_moe import sharding
from paxml_moe.context import HIDDEN_AXES, TOKEN_AXES, Context
from paxml_moe.sharding.axes import MESH_AXES
from paxml_moe.sharding.manual import per_replica
from paxml_moe.sharding.ops import AXIS_TYPES


def context(segment_ids):
  segment_ids = np.asarray(segment_ids, np.int32)
  index = np.arange(segment_ids.shape[1], dtype=np.int32)
  starts = np.diff(segment_ids, prepend=-1) != 0
  positions = index - np.maximum.accumulate(index * starts, axis=1)
  return Context(np.zeros_like(segment_ids), segment_ids, positions)


def random_weights(layer, *arguments):
  """With no gain at 1 and no bias at 0, where a mistake could hide."""
  shapes = jax.eval_shape(lambda: layer.init(jax.random.key(0), *arguments))['params']
  rng = np.random.default_rng(1)
  return jax.tree.map(lambda leaf: rng.normal(0, 0.5, leaf.shape).astype(leaf.dtype), shapes)


def with_gradients(f):
  """Returns f's result, and the gradients by params and x of a scalar made from it."""

  @jax.jit
  def run(params, x, ctx):
    y, pull_back = jax.vjp(functools.partial(f, ctx=ctx), params, x)
    return y, *pull_back(jnp.cos(y))

  return run


def decoded(step, x, whole, prompt):
  """The results of a prefill on `prompt` places, and then of one call for each later place.

  `step(cache, x, ctx)` returns a result and the new cache. `whole` has one left-padded document in
  each sequence.
  """
  step, length = jax.jit(step), x.shape[1]
  padding, places = (whole.segment_ids == 0).sum(1, keepdims=True), np.arange(length)
  ids = np.take_along_axis(whole.token_ids, (places + padding) % length, 1)
  cache, results = {}, []
  for start, stop in [(0, prompt), *((place, place + 1) for place in range(prompt, length))]:
    so_far = (places < stop - padding).astype(np.int32)
    full = Context(ids * so_far, so_far, places + 0 * so_far) if start else None
    ctx = jax.tree.map(lambda field, part=slice(start, stop): field[:, part], whole)
    y, cache = step(cache, x[:, start:stop], ctx.replace(cache_size=length, full=full))
    results.append(y)
  return np.concatenate(results, 1)


def set_mesh(mode, shape):
  sizes = [shape.get(axis, 1) for axis in MESH_AXES]
  return jax.set_mesh(jax.make_mesh(sizes, MESH_AXES, (AXIS_TYPES[mode],) * len(sizes)))


def on_mesh(mode, shape, f, params, x, ctx):
  """`with_gradients(f)` as the trainer runs it: one replica at a time, each on its own mesh."""

  def replica(params, rows):
    x, ctx = rows
    ctx = jax.tree.map(lambda field: sharding.constrain(field, TOKEN_AXES), ctx)
    return with_gradients(f)(params, sharding.constrain(x, HIDDEN_AXES), ctx)

  with set_mesh(mode, shape):
    rows = jax.device_put((x, ctx), jax.P('data'))
    y, by_params, by_x = jax.device_get(
      jax.jit(functools.partial(per_replica, replica))(params, rows)
    )
  return np.concatenate(y), jax.tree.map(lambda each: each.sum(0), by_params), np.concatenate(by_x)


def assert_close(actual, expected, tolerance=1e-4):
  """Leaf by leaf, relative to its norm."""

  def check(path, ours, theirs):
    error = np.linalg.norm(np.asarray(ours, np.float32) - np.asarray(theirs))
    assert error <= tolerance * np.linalg.norm(theirs), jax.tree_util.keystr(path)

  jax.tree.map_with_path(check, actual, expected)
