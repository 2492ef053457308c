"""Rebuilds a user's experiment class from its built-in parents and knob values, with no import.

This "stand-in" is used when a job folder's class is untrusted, or when it is defined in a script
that would start training if it were imported.
"""

import json
from typing import Any

from paxml_moe.base_experiment import BaseExperiment
from paxml_moe.config import knobs, saved
from paxml_moe.errors import prefixed
from paxml_moe.templates import is_built_in


def added_to(content: dict[str, Any], experiment: BaseExperiment) -> dict[str, Any]:
  """The content of launch.json, with what a later launch needs to rebuild the user's class.

  If `experiment` is itself a stand-in, what the earlier launch.json said of that class is kept.
  """
  if (launch := getattr(experiment, '_launch', None)) is None:
    return content | {'stand_in': _encode(experiment)}
  kept = {name: launch.get(name) for name in ('experiment', 'stand_in', 'script')}
  # This launch runs from the saved config, without the first launch's overrides. Keep those in
  # launch.json for later launches that import the user's experiment class.
  if isinstance(experiment, saved.SavedExperiment):
    kept |= {name: launch[name] for name in ('mini', 'knobs', 'absolute_paths', 'directory')}
    kept['edits'] = launch['edits'] + content['edits']
  return content | kept | ({} if launch.is_trusted else {saved.UNTRUSTED: True})


def _encode(experiment: BaseExperiment) -> dict[str, Any]:
  """What `of_knobs` and `around_tree` need, as JSON.

  `class_knobs` is None if the user's classes define anything but knobs with plain values.
  """
  written, _ = knobs.as_written(type(experiment))
  lineage = [
    parent
    for parent in written.__mro__[:-1]
    if not (issubclass(parent, saved.SavedExperiment) or knobs.origin_of(parent))
  ]
  members = {
    name: value
    for parent in lineage
    if not is_built_in(parent)
    for name, value in vars(parent).items()
    if callable(value) or not name.startswith('__')
  }
  class_knobs = {
    name: saved.encode(getattr(written, name))
    for name in members
    if name.isupper() and not knobs.is_default(written, name)
  }
  is_plain = all(name.isupper() for name in members) and '"unsaved":' not in json.dumps(class_knobs)
  in_effect = {
    name: saved.encode(value)
    for name, value in knobs.values_of(experiment).items()
    if not knobs.is_default(type(experiment), name)
  }
  return {
    'name': written.__name__,
    'parents': [saved.encode(parent) for parent in lineage if is_built_in(parent)],
    'class_knobs': class_knobs if is_plain else None,
    'knobs': {name: value for name, value in in_effect.items() if not saved.names_code(value)},
  }


def of_knobs(launch: saved.File) -> type[BaseExperiment] | None:
  """A class that equals the user's, if theirs only sets knobs."""
  if (found := launch.get('stand_in')) is None or not found['class_knobs']:
    return None
  # The class gets a module name outside paxml_moe, so that its knobs do not count as defaults.
  return _rebuilt(launch, (), found['class_knobs'], __module__='(job folder)')


def around_tree(tree: type[BaseExperiment], launch: saved.File | None) -> type[BaseExperiment]:
  """Adds to a saved config's experiment the model family and the knobs that an export reads."""
  # Releases up to 0.2.0 saved no `stand_in` entry in the launch file.
  if not (launch and (found := launch.get('stand_in'))):
    return type(tree.__name__, (tree,), {'_launch': launch})
  return _rebuilt(launch, (tree,), found['knobs'], _origin='the job folder')


def _rebuilt(
  launch: saved.File, first: tuple[type, ...], encoded: dict[str, Any], **members: Any
) -> type[BaseExperiment]:
  found = launch['stand_in']
  parents = launch.decode(found['parents'], 'The experiment')
  values = {name: launch.decode(value, name) for name, value in encoded.items() if name.isupper()}
  with prefixed(f'{launch.path} is damaged:', TypeError):
    return type(found['name'], (*first, *parents), {**values, **members, '_launch': launch})
