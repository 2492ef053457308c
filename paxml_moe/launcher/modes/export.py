"""`--mode=export`."""

import argparse
import logging
from collections.abc import Callable
from typing import Any

from paxml_moe.errors import UserError
from paxml_moe.hf.export import Export
from paxml_moe.hf.export_weights import ExportWeights
from paxml_moe.launcher.launch import Launch, WeightsAtStep

_log = logging.getLogger(__name__)


def run(launch: Launch) -> dict[str, Any]:
  return write(launch, launch.flags, lambda needed: launch.weights(needed.saved, needed.initial))


def write(
  launch: Launch, flags: argparse.Namespace, load: Callable[[ExportWeights], WeightsAtStep]
) -> dict[str, Any]:
  """Exports the weights that `load` returns. It is called only once all checks have passed."""
  program = launch.unchecked_program  # No kernel runs, and the model need not fit in memory.
  blueprint = program.blueprint
  launch.announce(program)
  if flags.adapter and not blueprint.adapters:
    raise UserError('--adapter is for a model that has adapters. This one has no LORA_RANK.')
  if flags.adapter_for and not flags.adapter:
    raise UserError('--adapter_for chooses the layout of adapters, so it needs --adapter.')
  export, reader = Export(launch.job, flags.output, launch.input), flags.adapter_for or 'peft'
  if flags.adapter:
    export.adapter_files(blueprint, reader)  # Refuses before any weights are loaded.
  weights, step = load(ExportWeights(export, program, flags.adapter))
  if flags.adapter:
    summary = export.write_adapter(blueprint, weights, flags.output_dtype, reader)
  else:
    summary = export.write(blueprint, weights, trained=step is not None, dtype=flags.output_dtype)
  _log.info('Wrote %(tensors)d tensors of a %(model_type)s model, in %(dtype)s.', summary)
  return {'step': step, 'output': flags.output, **summary}
