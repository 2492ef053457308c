"""Features that change the model, the objective or the optimizer.

The reference run has these too, so a comparison cannot tell if one is ignored. Each function looks
for evidence that its feature took effect.
"""

import functools

import fiddle as fdl
import jax
import numpy as np

from paxml_moe.config.job import Job
from paxml_moe.layers.attention.grouped_query import GroupedQueryAttention
from paxml_moe.layers.attention.latent import LatentAttention
from paxml_moe.layers.feed_forward import GatedMlp
from paxml_moe.layers.moe.mixture import MixtureOfExperts
from paxml_moe.sweep.features.declaration import feature, has_stack, layers_in
from paxml_moe.sweep.trial import Trial
from paxml_moe.tasks.language_model import LanguageModelTask

# An experiment can switch OBJECTIVE only if its own task is next-token prediction.
_objective = functools.partial(
  feature, suits=lambda job: fdl.get_callable(job.config.task) is LanguageModelTask
)


def _is_dense(job: Job) -> bool:
  is_fresh = job.config.task.train.initial_weights is None
  has_mlps = 'HIDDEN_DIMS' in job.knobs_in_use and bool(layers_in(job, GatedMlp))
  return is_fresh and has_mlps and not layers_in(job, MixtureOfExperts)


def _has_logits_to_clip(job: Job) -> bool:
  mixers = [*layers_in(job, GroupedQueryAttention), *layers_in(job, LatentAttention)]
  bare = [mixer for mixer in mixers if getattr(mixer, 'qk_norm_tpl', None) is None]
  return bool(bare) and all(
    hasattr(fdl.get_callable(mixer.core_tpl), 'peak_logits') for mixer in bare
  )


@feature(other_result={'UPCYCLE_EXPERTS': 12}, suits=_is_dense, cost=1.5)
def upcycling(run: Trial) -> bool:
  """Routers report the loads of twelve experts."""
  return {len(load) for load in run.layer_metrics['expert_load'].values()} == {12}


@feature(other_result={'MHC_EXPANSION_RATE': 2}, cost=1.8)
def mhc(run: Trial) -> bool:
  """The step reports the gain of the matrices that mix the residual streams."""
  return run.metrics['mhc_gain_forward'] > 0


@feature(other_result={'MTP_DEPTH': 1}, cost=1.5)
def mtp(run: Trial) -> bool:
  """The step reports a multi-token prediction loss."""
  return run.metrics['mtp_loss'] > 0


@feature(other_result={'LORA_RANK': 4}, excludes=['qk_clip'], cost=1.3)
def lora(run: Trial) -> bool:
  """Training changes the adapters, and leaves the embedding as it is."""
  moved = run.moved
  return any('lora' in name for name in moved) and not any('embedding.' in name for name in moved)


@feature(other_result={'LORA_RANK': 4, 'FROZEN_DTYPE': 'nf4'}, excludes=['qk_clip'], cost=1.4)
def quantized_base(run: Trial) -> bool:
  """Adapters train on matrices that are held as bytes."""
  return lora(run) and any(weight.dtype == np.uint8 for weight in run.weights[0].values())


@_objective(other_result={'OBJECTIVE': 'next_token'})
def next_token(run: Trial) -> bool:
  """The loss is normalized by the sum of the batch's token weights."""
  return run.metrics['total_weights'] == run.batch.weights.sum()


@_objective(other_result={'OBJECTIVE': 'dpo'}, cost=1.2)
def dpo(run: Trial) -> bool:
  """The step reports the reward margin between chosen and rejected responses."""
  return 'margin' in run.metrics


@_objective(other_result={'OBJECTIVE': 'distillation', 'DISTILLATION_BETA': 0.5}, cost=1.2)
def distillation(run: Trial) -> bool:
  """The step reports a divergence from the teacher."""
  return run.metrics['divergence'] > 0


@_objective(
  other_result={'OBJECTIVE': 'grpo', 'KL_WEIGHT': 0.1, 'SAMPLER_CORRECTION': 'token_truncate'},
  cost=1.2,
)
def grpo(run: Trial) -> bool:
  """The step reports the importance-sampling correction, and the KL to the reference model."""
  return run.metrics.keys() >= {'sampler_correction', 'kl'}


@_objective(other_result={'OBJECTIVE': 'gspo', 'CLIP_LOW': 0.5, 'CLIP_HIGH': 0.5})
def gspo(run: Trial) -> bool:
  """The step reports the log-probability gap to the sampler, and averages over sequences."""
  return 'logprob_gap' in run.metrics and run.metrics['total_weights'] < run.batch.weights.sum()


@feature(other_result={'DROPOUT': 0.1})
def dropout(run: Trial) -> bool:
  """The blocks' dropout layers generate random bits."""
  return any('dropout' in op.scope for op in run.operations('random_bits'))


@feature(other_result={'ROUTER_JITTER': 0.1})
def jitter(run: Trial) -> bool:
  """The MoE layers generate random bits."""
  return any('/ffn/' in f'{op.scope}/' for op in run.operations('random_bits'))


@feature(other_result={'BALANCE_LOSS_WEIGHT': 0.01, 'BALANCE_SCOPE': 'batch'})
def batch_balance(run: Trial) -> bool:
  """The step reports a load-balancing loss that is computed over the global batch."""
  return run.metrics['balance_loss'] > 0 and run.program.blueprint.pools_rows


@feature(other_result={'Z_LOSS_WEIGHT': 1e-3})
def z_loss(run: Trial) -> bool:
  """The step reports a z-loss."""
  return run.metrics['z_loss'] > 0


@feature(other_result={'QK_CLIP': 0.01}, suits=_has_logits_to_clip)
def qk_clip(run: Trial) -> bool:
  """One step shrinks some layer's largest attention logit to less than half."""
  first, second, *_ = (step['max_attention_logit'] for step in run.layer_steps)
  return any(second[layer] < first[layer] / 2 for layer in first)


@feature(other_result={'FROZEN_WEIGHTS': ['layers.0.*']}, suits=has_stack)
def frozen(run: Trial) -> bool:
  """Training leaves the first layer as it is, and changes the second."""
  layers = {name.split('.')[1] for name in run.moved if name.startswith('layers.')}
  return '0' not in layers and '1' in layers


@feature(other_result={'OPTIMIZER': 'muon'}, cost=1.2)
def muon(run: Trial) -> bool:
  """The optimizer's update has matmuls, as Muon's orthogonalization does."""
  return any('optimizer' in op.scope for op in run.operations('dot_general'))


@feature(other_result={'OPTIMIZER': 'adafactor'}, cost=1.2)
def adafactor(run: Trial) -> bool:
  """The optimizer has less state than two moments for each weight."""
  state = jax.tree.leaves(run.program.abstract_state.optimizer)
  trained = run.program.task.train.learner.trained(run.program.blueprint).values()
  return sum(np.prod(leaf.shape) for leaf in state) < 1.5 * sum(spec.size for spec in trained)
