"""The weights that a new run starts from: the model's, its adapters' and its frozen models'."""

import logging

from paxml_moe.errors import UserError
from paxml_moe.model.initialization import DrawnWeights, innermost, random_weights
from paxml_moe.model.model import Weights, frozen_prefix
from paxml_moe.program.sharded_task import ShardedTask

_log = logging.getLogger(__name__)


def check_lora_base(program: ShardedTask) -> None:
  """Refuses LoRA on a base model that is random only because no initial weights were given."""
  if program.blueprint.adapters and innermost(program.task.train.initial_weights) is None:
    raise UserError(
      'LoRA trains only the adapters, and the model under them has random weights. Start from a '
      'published model with --exp=HuggingFace --fdl.HF_MODEL=NAME, or from a job with '
      '--fdl.INIT_FROM=FOLDER. To train every weight from scratch, leave LORA_RANK out.'
    )


def load(program: ShardedTask, base: Weights | None = None) -> Weights:
  """Loads or initializes every weight, and logs where each part of the model comes from.

  A `base` stands in for the model's own weights, apart from the adapters. It need have only those
  that the initial adapters replace.
  """
  blueprint, train, frozen = program.blueprint, program.task.train, program.task.frozen_models
  random = DrawnWeights(train.seed)
  origins = [str(train.initial_weights or random)]
  if blueprint.adapters:
    origins.append(f'adapters: {train.initial_adapters or "new"}')
  origins += [f'{name} (frozen): {other.weights or random}' for name, other in frozen.items()]
  _log.info('Initial weights: %s.', '; '.join(origins))
  for path, adapter in blueprint.adapters.items():
    if adapter.rows:
      _log.info('LORA_TOKENS: %d rows of %s train too.', len(adapter.rows), path)

  adapters = {path: program.shardings.weights[path] for path in blueprint.adapter_paths}
  if base is None:
    weights = program.loaded(blueprint.without(adapters), train.initial_weights)
  else:
    weights = dict(base)
  if train.initial_adapters is None:
    weights |= random_weights(blueprint, adapters, train.seed)
  elif not adapters:
    raise UserError('There are initial adapters, but the model has no LoRA layers.')
  elif load_onto := getattr(train.initial_adapters, 'load_onto', None):
    weights |= load_onto(weights, blueprint, program.shardings.weights)
  else:
    weights |= train.initial_adapters.load(blueprint, adapters)
  for name, other in program.model.frozen.items():
    weights |= program.loaded(other.blueprint, frozen[name].weights, frozen_prefix(name))
  return {path: weights[path] for path in program.model.stored.weights if path in weights}
