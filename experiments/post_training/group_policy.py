"""The knobs for OBJECTIVE=grpo and OBJECTIVE=gspo."""

from typing import Any, Literal

import fiddle as fdl

from paxml_moe.base_task import Rollouts
from paxml_moe.config.values import Amount, Size
from paxml_moe.data.prompts import PromptInput
from paxml_moe.errors import UserError
from paxml_moe.experiments.policy_gradient import made_up_rollouts
from paxml_moe.experiments.post_training.reference import WithReference
from paxml_moe.rl.tools import Toolbox
from paxml_moe.tasks.group_policy import GroupPolicyTask

_Correction = Literal['token_truncate', 'token_mask', 'sequence_truncate', 'sequence_mask']


class GroupPolicyTraining(WithReference):
  """TRAIN_DATA has prompts to sample from if there is a REWARD, and else scored rollouts."""

  REWARD: Any = None  # Scores completions: a function, its name as file.py:name, or a list of them.
  REWARD_WEIGHTS: list[float] | None = None  # Each reward's weight in their sum. None is 1 each.
  TOOLS: Any = None  # Functions that a rollout may call, named as in REWARD.
  TOOL_SECONDS: Amount = 30.0  # A tool call that takes longer fails, and ends its rollout.
  MASK_TRUNCATED: bool = False  # A completion that is cut off at MAX_DECODE_STEPS has no loss.
  GROUP_SIZE: Size = 8  # Samples per prompt. Each is one sequence of the batch.
  ROLLOUT_STEPS: Size = 1  # How many consecutive steps sample from the same weights.
  REPLAY_ROUTES: bool = True  # Training sends each token to the experts that sampling did.
  SCALE_ADVANTAGES: bool = True  # Divides a group's advantages by the std of its rewards.
  KL_WEIGHT: Amount = 0.0  # The weight of the KL penalty against the REFERENCE.
  # Importance-weights the loss, where the sampler's token probabilities differ from the trainer's.
  SAMPLER_CORRECTION: _Correction | None = None
  SAMPLER_CORRECTION_CAP: Amount = 3.0  # Importance weights above this are truncated or masked.

  @property
  def CLIP_LOW(self) -> Amount:
    """The probability ratio is clipped below at 1 minus this."""
    return 3e-4 if self.OBJECTIVE == 'gspo' else 0.2

  @property
  def CLIP_HIGH(self) -> Amount:
    """The probability ratio is clipped above at 1 plus this."""
    return 4e-4 if self.OBJECTIVE == 'gspo' else 0.2

  @property
  def LOSS_AVERAGING(self) -> Literal['token', 'sequence', 'constant']:
    """Averages the loss over all tokens, in each sequence first, or over MAX_DECODE_STEPS."""
    return 'sequence' if self.OBJECTIVE == 'gspo' else 'token'

  @property
  def OLD_POLICY(self) -> Literal['current', 'sampler', 'stored']:
    """The denominator of the probability ratio. 'stored' is each record's `old_logprobs`."""
    is_fresh = self.REWARD is not None and self.ROLLOUT_STEPS == 1
    return 'current' if is_fresh or self.SAMPLER_CORRECTION else 'sampler'

  def task(self) -> fdl.Config[Any]:
    task = super().task()
    fdl.update_callable(task, GroupPolicyTask)
    task.clip_low, task.clip_high, task.kl_weight = self.CLIP_LOW, self.CLIP_HIGH, self.KL_WEIGHT
    task.ratio_of = 'sequence' if self.OBJECTIVE == 'gspo' else 'token'
    task.averaging, task.old_policy = self.LOSS_AVERAGING, self.OLD_POLICY
    if self.SAMPLER_CORRECTION:
      task.correction, task.correction_cap = self.SAMPLER_CORRECTION, self.SAMPLER_CORRECTION_CAP
    if self.REWARD is not None:
      if self.OLD_POLICY == 'stored' or not (self.TEMPERATURE or self.model_only):
        raise UserError('A run that samples needs a TEMPERATURE above 0, and stores no OLD_POLICY.')
      task.rollouts = fdl.Config(Rollouts, self.REWARD, self.ROLLOUT_STEPS, self.SCALE_ADVANTAGES)
      task.rollouts.reward_weights = self.REWARD_WEIGHTS
      task.rollouts.masks_truncated = self.MASK_TRUNCATED
    return self.with_reference(task) if self.KL_WEIGHT else task

  def input(self, data: Any, batch_size: int, is_training: bool) -> fdl.Config[Any]:
    if self.REWARD is None:
      return super().input(data, batch_size, is_training)
    config: fdl.Config[Any] = super().input(data, self.batch_size(), is_training)
    fdl.update_callable(config, PromptInput)
    config.group_size, config.new_tokens = self.GROUP_SIZE, self.MAX_DECODE_STEPS
    config.temperature, config.replays = self.TEMPERATURE, self.REPLAY_ROUTES
    if self.TOOLS:
      config.toolbox = fdl.Config(Toolbox, self.TOOLS, self.TOOL_SECONDS)
    return config

  def mini(self) -> dict[str, Any]:
    return super().mini() | made_up_rollouts() | {'REWARD': None}
