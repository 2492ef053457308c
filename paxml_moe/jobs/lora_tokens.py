"""Chooses LORA_TOKENS, the tokens whose rows of the embedding and the head train under LoRA.

A base model has often never seen the tokens of its own chat template, and their rows are then all
alike. No adapter on the layers can tell such tokens apart, so the model would never learn to stop.
"""

import itertools
import json
import logging
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from paxml_moe.config.job import Job
from paxml_moe.data.batch import Batch
from paxml_moe.data.inputs import PackedInput
from paxml_moe.data.tokenizers import Tokenizer
from paxml_moe.jobs.chat_templates import LearntTemplate
from paxml_moe.jobs.checkpoint import Checkpoint
from paxml_moe.model.partial_loading import load_only
from paxml_moe.program import Program
from paxml_moe.sharding import ops
from paxml_moe.storage import Path
from paxml_moe.utils.formatting import first_few

_log = logging.getLogger(__name__)
_KNOB = 'LORA_TOKENS'
_SAMPLE_TOKENS, _SAMPLE_BATCHES = 1 << 18, 16  # How much data is searched for special tokens.
# A row is untrained if it is this close to another, as a share of the rows' spread.
_ALIKE = 0.1


def recorded_at(place: Path) -> list[int] | None:
  """The LORA_TOKENS of the job in this folder. None if it has no checkpoint.

  The config depends on it, so each process reads it directly, before JAX is started.
  """
  records = (checkpoint.read_record() for checkpoint in Checkpoint.list_at(place))
  return next((json.loads(record.settings.get(_KNOB, '[]')) for record in records if record), None)


def as_begun(job: Job, place: Path) -> Job:
  """The job with the tokens that its checkpoints have, so that it keeps its trained weights."""
  if not _is_open(job) or (ids := recorded_at(place)) in (None, _tokens_of(job)):
    return job
  return job.with_derived({_KNOB: ids})


def with_untrained(job: Job, program: Program, place: Path) -> Job:
  """For a job that has not begun: adds the special tokens that the base never learnt.

  Every process must call this.
  """
  if not _is_open(job) or recorded_at(place) is not None:
    return job
  if job.train_input.is_synthetic or not (tokenizer := job.train_input.load_tokenizer()):
    return job
  if new := new_in_template(job, tokenizer):
    tokenizer.check_fits(program.blueprint.vocab_size)
  special = _special_tokens_of_data(job.train_input, tokenizer, program) | new
  candidates = sorted(special.keys() - new.keys() - {*_tokens_of(job)})
  untrained = _untrained(program, candidates) if candidates else []
  if not (found := sorted({*new, *untrained} - {*_tokens_of(job)})):
    return job
  _log.warning(
    'The base model never learnt the tokens %s. LoRA could not learn to read or write them, so '
    'their rows of the embedding and the head train too. To keep those frozen, set %s=[].',
    first_few([special[token] for token in found]),
    _KNOB,
  )
  return job.with_derived({_KNOB: sorted([*_tokens_of(job), *found])})


def new_in_template(job: Job, tokenizer: Tokenizer) -> dict[int, str]:
  """The tokens that CHAT_TEMPLATE adds to the base's. A spare row may look trained, and is not."""
  base = getattr(job.experiment, 'INIT_FROM', None)
  base = base[-1] if isinstance(base, list) else base
  learnt = LearntTemplate(base)(tokenizer) if tokenizer.new_tokens and base else None
  new = {*tokenizer.new_tokens} - {*(learnt.tokens if learnt else ())}
  return {token: text for token, text in tokenizer.added_tokens.items() if text in new}


def _tokens_of(job: Job) -> list[int]:
  return getattr(job.experiment, _KNOB)


def _is_open(job: Job) -> bool:
  return job.has_default(_KNOB, 'lora_tpl.ids')


def _special_tokens_of_data(
  data: PackedInput, tokenizer: Tokenizer, program: Program
) -> dict[int, str]:
  """Those in the first batches. If they are chats, also the others that the template can write."""
  if not tokenizer.added_tokens:
    return {}
  count = min(_SAMPLE_TOKENS // (data.batch_size * data.seq_len) + 1, _SAMPLE_BATCHES)
  seen: set[int] = set()
  for batch in itertools.islice(data.open(program.limits), count):
    if isinstance(batch, Batch):
      rows = [batch.input_ids[batch.segment_ids > 0], batch.labels[batch.weights != 0]]
    else:
      rows = [prompt.example.input_ids for prompt in batch]
    seen.update(np.unique(np.concatenate(rows)).tolist())
  seen &= tokenizer.added_tokens.keys()
  if seen - {tokenizer.bos_id, tokenizer.eos_id}:
    seen |= tokenizer.template_ids
  size = program.blueprint.vocab_size
  return {token: tokenizer.added_tokens[token] for token in seen if token < size}


def _untrained(program: Program, ids: Sequence[int]) -> list[int]:
  blueprint, source = program.blueprint, program.task.train.initial_weights
  paths = [path for path in blueprint.base_paths if blueprint.weights[path].axes[:1] == ('vocab',)]
  if not (weights := load_only(paths, source, blueprint, program.shardings.weights)):
    return []

  def flags(*tables: jax.Array) -> jax.Array:
    return jnp.stack([are_untrained(table, np.array(ids)) for table in tables]).any(0)

  is_untrained = ops.compute_onto(flags, program.replicated, *weights.values())
  return [*itertools.compress(ids, np.asarray(is_untrained.addressable_data(0)))]


def are_untrained(table: jax.Array, ids: np.ndarray) -> jax.Array:
  """Whether each of these rows [n] of a table [V, D] is about zero, the mean, or another row.

  Weight decay leaves an unused row of an embedding near zero, a head pushes all its unused rows the
  same way, and rows that were added later start as the mean.
  """
  table = table.astype(jnp.float32)
  mean = table.mean(0)
  centred = table - mean
  sizes, rows = jnp.square(centred).sum(-1), centred[ids]
  distances = sizes[ids, None] + sizes - 2 * jnp.matmul(rows, centred.T, precision='highest')
  to_others = jnp.where(ids[:, None] == jnp.arange(len(table)), jnp.inf, distances).min(-1)
  nearest = jnp.stack([to_others, sizes[ids], jnp.square(table[ids]).sum(-1)]).min(0)
  return nearest < _ALIKE**2 * sizes.mean()
