import jax
import numpy as np
import pytest

from paxml_moe.base_task import Decode
from paxml_moe.inference.sampling import Sampler, pick
from tests import tiny

PROBABILITIES = np.array([0.1, 0.4, 0.2, 0.3])


@pytest.mark.parametrize(
  ('settings', 'expected'),
  [
    ({'temperature': 0}, [0, 1, 0, 0]),
    ({}, PROBABILITIES),
    ({'temperature': 0.5}, PROBABILITIES**2),
    ({'top_k': 2}, [0, 4, 0, 3]),
    ({'top_p': 0.75}, [0, 4, 2, 3]),
    ({'top_k': 3, 'top_p': 0.75}, [0, 4, 0, 3]),
  ],
)
def test_tokens_are_drawn_from_the_right_distribution(settings, expected):
  def draw(index):
    return pick(jax.numpy.log(PROBABILITIES), jax.random.key(index), Decode(**settings))

  shares = np.bincount(jax.jit(jax.vmap(draw))(np.arange(20_000)), minlength=4) / 20_000
  np.testing.assert_allclose(shares, expected / np.sum(expected), atol=0.012)
  np.testing.assert_array_equal(shares == 0, np.equal(expected, 0))


def test_a_sample_depends_on_its_seed_and_place_but_not_its_batch_and_ends_at_a_stop_token():
  stops = list(range(8))
  sampler = Sampler(tiny.program_of(MAX_DECODE_STEPS=12, STOP_TOKENS=stops), shape=(4, 4))
  prompts = [[9], [9], [10, 11, 12, 13], [3, 20], [21], [22]]
  rollouts = sampler(tiny.first_weights(), prompts)
  (again,) = sampler(tiny.first_weights(), [prompts[3]], first_index=3)
  np.testing.assert_array_equal(again.input_ids, rollouts[3].input_ids)
  assert rollouts[0].input_ids.tolist() != rollouts[1].input_ids.tolist()
  sampled = [rollout.input_ids[rollout.loss_mask > 0] for rollout in rollouts]
  assert len(set(map(len, sampled))) > 1
  for tokens in sampled:
    assert not np.isin(tokens[:-1], stops).any() and (tokens[-1] in stops or len(tokens) == 12)
