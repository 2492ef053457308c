import jax
import numpy as np
import pytest

from paxml_moe.base_task import Decode
from paxml_moe.data import tokenizers
from paxml_moe.inference.engine import Engine
from paxml_moe.inference.sampling import Sampler
from paxml_moe.inference.token_choice import pick
from tests import tiny
from tests.data import chats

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


@pytest.mark.parametrize('top_p', [0.01, 0.3, 0.9])
def test_top_p_gives_what_a_sort_gives_with_the_same_noise(top_p):
  logits = (
    np.random.default_rng(0).normal(0, 2, (200, 50)).round(1).astype(np.float32)
  )  # With ties.
  keys = jax.random.split(jax.random.key(0), len(logits))
  found = jax.vmap(lambda *inputs: pick(*inputs, Decode(top_p=top_p)))(logits, keys)
  noise = jax.vmap(lambda key: jax.random.gumbel(key, (50,)))(keys)
  for token, row, noisy in zip(found, logits, np.asarray(logits + noise), strict=True):
    order = np.argsort(-row, kind='stable')
    shares = np.exp(row[order]) / np.exp(row).sum()
    nucleus = order[shares.cumsum() - shares < top_p]
    assert token == nucleus[noisy[nucleus].argmax()]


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


def test_a_sample_ends_with_its_turn_and_has_no_id_beyond_the_tokenizer(tmp_path):
  tokenizer = tokenizers.load(chats.write_tokenizer(folder=tmp_path))
  program = tiny.program_of(VOCAB_SIZE=1000, MAX_DECODE_STEPS=100, TEMPERATURE=100)
  rollouts = Sampler(program, tokenizer)(program.initial_weights(), [[5]] * 16)
  drawn = [tokenizer.spell(rollout.input_ids[-1:]) for rollout in rollouts]
  assert max(rollout.input_ids.max() for rollout in rollouts) in range(256, tokenizer.vocab_size)
  assert '<|end|>' in drawn
  assert not any('<|end|>' in tokenizer.spell(rollout.input_ids[:-1]) for rollout in rollouts)


def test_the_default_tokenizer_limits_only_text_and_a_long_prompt_pads_no_short_one(monkeypatch):
  program, shapes = tiny.program_of(VOCAB_SIZE=1000, MAX_DECODE_STEPS=30, STOP_TOKENS=[]), []
  run = Engine.run

  def spy(engine, weights, requests, slots, size, halvings):
    shapes.append((slots, size))
    return run(engine, weights, requests, slots, size, halvings)

  monkeypatch.setattr(Engine, 'run', spy)
  sampler = Sampler(program, tokenizers.load('bytes'))
  text, long, ids = sampler(program.initial_weights(), ['abc', [7] * 130, [5, 6]])
  assert text.input_ids.max() < 259 <= ids.input_ids.max()
  assert shapes == [(2, 4 + 30), (0, 256 + 30)]
  assert [len(one.input_ids) - 30 for one in (text, long, ids)] == [3, 130, 2]
