"""`paxml_moe.load`."""

import logging
import os
from collections.abc import Iterable, Mapping
from typing import Any

from paxml_moe.api import arguments, opening
from paxml_moe.api.calls import from_python
from paxml_moe.api.model import Model, Place, Scratch
from paxml_moe.config import values
from paxml_moe.errors import UserError
from paxml_moe.jobs.warm_start import AveragedWeights
from paxml_moe.model.initialization import is_pretrained
from paxml_moe.sharding.mesh import MeshLayout, MeshShape

_log = logging.getLogger(__name__)
_MESH_KNOBS = {'ICI_MESH_SHAPE', 'DCN_MESH_SHAPE', 'TOPOLOGY', 'SHARD_MODE', 'PIPELINE_REPEATS'}
_DERIVING_KNOBS = {'KEEP_EXPERTS', 'UPCYCLE_EXPERTS', 'ADDED_TOKENS'}


def load(
  name: Place | Iterable[Place],
  *,
  mesh: MeshShape | None = None,
  experiment: opening.Experiment | None = None,
  trust_code: bool = False,
  **knobs: Any,
) -> Model:
  """Loads a model.

  Args:
    name: A job folder, whose newest checkpoint is used, a checkpoint, a Hugging Face folder or a
      hub name. The weights of a list of checkpoints are averaged.
    mesh: How to shard the model, as in `{'fsdp': -1}`. By default it is on one device.
    experiment: The class or its name, if the job folder cannot say which it was.
    trust_code: Imports the code that the folder names even if someone else launched the job.
    **knobs: Knobs to change, such as `TEMPERATURE=0`. With KEEP_EXPERTS, it is pruned.
  """
  with from_python(trust_code=trust_code):
    if misplaced := _MESH_KNOBS & knobs.keys():
      raise UserError(f"{min(misplaced)} is for training. Give a mesh, as in mesh={{'fsdp': -1}}.")
    layout, scratch = MeshLayout(values.convert('mesh', mesh or {}, MeshShape)), Scratch()
    place, knobs = _places(name), arguments.knobs_of(knobs, scratch)
    if isinstance(place, str) and not opening.is_job(place):
      loaded = (launch := opening.of_published(place, knobs, layout, experiment)).weights()
      if not is_pretrained(launch.job.task.train.initial_weights):
        _log.warning('No weights are taken from %s, so they are random.', place)
      return Model(lambda: (launch, loaded), trust_code, scratch)

    last = place if isinstance(place, str) else place[-1]
    if _DERIVING_KNOBS & knobs.keys():
      launch = opening.of_job(last, knobs | {'INIT_FROM': place}, layout, experiment)
      launch.flags.job_log_dir = None  # It is a new model, which only starts from the job's.
      loaded = launch.weights()
    else:
      loaded = (launch := opening.of_job(last, knobs, layout, experiment)).checkpoint_weights()
      if 'INIT_FROM' in knobs and not launch.program.blueprint.adapters:
        raise UserError(f'INIT_FROM has no effect, since the weights are those of {last}.')
      if isinstance(place, list):
        if (program := launch.program).blueprint.adapters:
          raise UserError('Only whole models can be averaged, and these checkpoints are of LoRA.')
        loaded.weights.clear()  # Makes room for the sum.
        loaded.weights.update(program.loaded(program.blueprint, AveragedWeights(place)))
    model = Model(lambda: (launch, loaded), trust_code, scratch)
    model.weights.edited |= {*loaded.weights} if isinstance(place, list) else set()
    return model


def _places(name: Any) -> str | list[str]:
  is_many = isinstance(name, Iterable) and not isinstance(name, str | os.PathLike | Mapping)
  places = arguments.plain(list(name) if is_many else [name])
  if not (places and all(isinstance(place, str) for place in places)):
    raise UserError(f'load() takes a path, a hub name or a list of checkpoints, not {name!r}.')
  if is_many and (others := [place for place in places if not opening.is_job(place)]):
    raise UserError(f'Only checkpoints can be averaged, and {others[0]} is none.')
  return places if is_many else places[0]
