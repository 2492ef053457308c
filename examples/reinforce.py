"""Sample, reward, update: a small MoE learns to repeat a digit, with its routes replayed.

    python examples/reinforce.py

The sampler runs in bfloat16 and the trainer in float32, as an inference engine and a trainer
would differ. The last lines give the gap between their log-probabilities with and without replay.
"""

import argparse

import numpy as np

from paxml_moe.experiments.policy_gradient import PolicyGradient
from paxml_moe.policy import Example, Policy

PROMPTS = [f'{digit}:' for digit in '0123']
SAMPLES_PER_PROMPT = 32
SETTINGS = {
  'GLOBAL_BATCH_SIZE': len(PROMPTS) * SAMPLES_PER_PROMPT,
  'MAX_SEQ_LEN': 8,
  'MAX_DECODE_STEPS': 6,
  'STOP_TOKENS': [],
  'TEMPERATURE': 1.0,
  'LEARNING_RATE': 3e-4,
  'WARMUP_STEPS': 0,
}


def reward(rollout: Example) -> float:
  """The share of sampled tokens that repeat the prompt's digit."""
  return float(np.mean(rollout.input_ids[rollout.loss_mask > 0] == rollout.input_ids[0]))


def with_advantages(rollouts: list[Example], rewards: np.ndarray) -> list[Example]:
  """Each rollout is measured against the others of its prompt."""
  groups = rewards.reshape(len(PROMPTS), -1)
  advantages = (groups - groups.mean(1, keepdims=True)) / (groups.std(1, keepdims=True) + 1e-6)
  return [
    rollout._replace(advantages=np.full(len(rollout.input_ids), advantage))
    for rollout, advantage in zip(rollouts, advantages.ravel(), strict=True)
  ]


def gaps(policy: Policy, rollouts: list[Example], replay: bool) -> np.ndarray:
  """|trainer's - sampler's| log-probability of each sampled token."""
  given = rollouts if replay else [rollout._replace(routed_experts=None) for rollout in rollouts]
  pairs = zip(policy.score(given), rollouts, strict=True)
  return np.concatenate([abs(new.logprobs - old.logprobs)[old.loss_mask > 0] for new, old in pairs])


def main(rounds: int) -> list[float]:
  policy = Policy(PolicyGradient, SETTINGS, sampler_overrides={'FPROP_DTYPE': 'bfloat16'})
  history, gap = [], {True: [], False: []}
  for number in range(1, rounds + 1):
    rollouts = policy.sample([prompt for prompt in PROMPTS for _ in range(SAMPLES_PER_PROMPT)])
    rewards = np.array([reward(rollout) for rollout in rollouts])
    for replay, found in gap.items():
      found.extend(gaps(policy, rollouts, replay))
    metrics = policy.update(with_advantages(rollouts, rewards))
    history.append(rewards.mean())
    if number == 1 or number % 10 == 0:
      differing = metrics['replay_mismatch']
      print(f'round {number}: reward {history[-1]:.3f}, routes that differ {differing:.2%}')
  for replay, found in gap.items():
    print(
      f'{"with" if replay else "without"} replay: mean gap {np.mean(found):.4f}, '
      f'99.9th percentile {np.quantile(found, 0.999):.3f}, largest {max(found):.3f}'
    )
  return history


if __name__ == '__main__':
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument('--rounds', type=int, default=80)
  main(parser.parse_args().rounds)
