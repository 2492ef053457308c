import contextlib

import jax
import numpy as np
import pytest

from examples import reinforce
from paxml_moe.errors import UserError
from paxml_moe.experiments.policy_gradient import PolicyGradientTraining
from paxml_moe.policy import Policy
from tests import tiny


class Learning(PolicyGradientTraining, tiny.Tiny):
  ICI_MESH_SHAPE = {'fsdp': 4, 'context': 2}
  MAX_DECODE_STEPS = 4
  OPTIMIZER = 'sgd'  # So that a small step must go uphill.
  LEARNING_RATE = 0.005


@contextlib.contextmanager
def compilations():
  seen = []

  def listen(event, *_, **__):
    if event.endswith('jaxpr_to_mlir_module_duration'):
      seen.append(event)

  jax.monitoring.register_event_duration_secs_listener(listen)
  yield seen
  jax.monitoring.unregister_event_duration_listener(listen)


@pytest.mark.slow
def test_rounds_compile_once_and_raise_the_probability_of_what_was_rewarded(tmp_path):
  policy = Policy(Learning)

  def play(prompts):
    rollouts = policy.sample(prompts)
    metrics = policy.update(
      [one._replace(advantages=np.ones(len(one.input_ids))) for one in rollouts]
    )
    assert metrics['logprob_gap'] < 1e-5 and metrics['replay_mismatch'] == 0
    pairs = zip(policy.score(rollouts), rollouts, strict=True)
    assert sum((new.logprobs - old.logprobs) @ old.loss_mask for new, old in pairs) > 0

  with compilations() as first:
    play([[3], [4, 5]])
  with compilations() as later:
    play([[6, 7, 8, 9, 10]] * 20)
  assert first and not later and policy.step == 2

  with pytest.raises(UserError, match='needs `advantages`'):
    policy.update(policy.sample([[3]]))
  policy.save(tmp_path)
  with pytest.raises(UserError, match='has a checkpoint of step 2'):
    policy.save(tmp_path)
  saved = tiny.program_of(INIT_FROM=str(tmp_path)).initial_weights()
  assert not np.allclose(saved['head.table'], tiny.first_weights()['head.table'])


@pytest.mark.slow
def test_the_examples_reward_rises():
  rewards = reinforce.main(rounds=60)
  assert np.mean(rewards[-5:]) > np.mean(rewards[:5]) + 0.3
