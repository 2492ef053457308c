import fiddle as fdl
import jax
import numpy as np

from paxml_moe.data.batch import NO_EXPERT, ROUTE_LIVE
from paxml_moe.layers.moe.hash_choice import HashChoice
from paxml_moe.layers.moe.router import Router
from tests.layers import harness

ROUTER = Router(num_experts=5, top_k=3, choice_tpl=fdl.Config(HashChoice, vocab_size=200))
CTX = harness.context([[1, 1, 1, 0]]).replace(token_ids=np.array([[7, 199, 7, 0]], np.int32))
X = np.random.default_rng(0).normal(size=(1, 4, 6)).astype(np.float32)


def test_a_fresh_table_has_distinct_experts_for_each_token_and_uses_them_all():
  table = np.asarray(jax.jit(ROUTER.init)(jax.random.key(0), X, CTX)['params']['choice']['table'])
  assert table.dtype == np.int32
  assert np.diff(np.sort(table)).all()
  np.testing.assert_allclose(np.bincount(table.ravel()), [120] * 5, rtol=0.25)


def test_forced_routes_replace_those_of_the_table():
  table = np.arange(600, dtype=np.int32).reshape(200, 3) % 5
  forced = np.full((1, 4, 3), ROUTE_LIVE, np.int32)
  forced[0, 2] = [4, NO_EXPERT, 0]
  params = {'kernel': np.ones((6, 5), np.float32), 'choice': {'table': table}}
  routing = jax.jit(ROUTER.apply)({'params': params, 'forced_routes': {'ids': forced}}, X, CTX)
  np.testing.assert_array_equal(
    routing.ids[0], [table[7], table[199], forced[0, 2], [NO_EXPERT] * 3]
  )
