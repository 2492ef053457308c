"""The public names with their parameters. This records those of a checkout:

PYTHONPATH=checkout python tests/public_interface.py > tests/released/0.1.0.txt
"""

import fnmatch
import importlib
import inspect
import pkgutil

PUBLIC = (
  *('experiment_registry', 'base_experiment', 'base_layer', 'base_task', 'context', 'errors'),
  *('sharding', 'weights', 'metrics', 'policy', 'saved_model', 'experiments*', 'layers*', 'tasks*'),
  *('training.learner', 'training.optimizers', 'training.schedules', 'training.spikes'),
  *('metric_writers', 'sweep.features'),
  *('data.inputs', 'data.sources', 'data.tokenizers'),
  *('sharding.mesh.MeshLayout', 'jobs.warm_start.CheckpointWeights'),
  *('hf.published.PublishedWeights', 'hf.formats', 'hf.settings'),
  *(f'hf.mapping.{name}' for name in ('Rule', 'same', 'norm', 'linear', 'under')),
  *('hf.prediction_layout.PredictionLayout', 'hf.peft.PeftAdapters', 'model.growing'),
  *('model.initialization.DrawnWeights', 'data.prompts.PromptInput'),
)


def is_public(name):
  name = name.removeprefix('paxml_moe.')
  return any(fnmatch.filter([name, name.rpartition('.')[0]], pattern) for pattern in PUBLIC)


def parameters_of(thing):
  """Such as ['x', 'scale=', '*name=']: '=' has a default, and '*' is by keyword only."""
  try:
    found = inspect.signature(thing).parameters.values()
  except (TypeError, ValueError):
    return []
  return [
    '*' * (one.kind == one.KEYWORD_ONLY) + one.name + '=' * (one.default is not one.empty)
    for one in found
    if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)
    and one.name not in ('parent', 'name')
    or one.name == 'name'
    and one.default is one.empty
  ]


def public_names():
  import paxml_moe

  folders = ('', '.layers', '.tasks', '.experiments')
  packages = [importlib.import_module(f'paxml_moe{folder}') for folder in folders]
  modules = {
    found.name
    for package in packages
    for found in pkgutil.walk_packages(package.__path__[:1], f'{package.__name__}.')
  }
  for name in sorted(modules):
    short = name.removeprefix(f'{paxml_moe.__name__}.')
    if not is_public(f'{name}.*') and not any(one.rpartition('.')[0] == short for one in PUBLIC):
      continue
    module = importlib.import_module(name)
    for key, thing in vars(module).items():
      is_own = getattr(thing, '__module__', None) == name and key[0] != '_'
      if is_public(f'{name}.{key}') and (is_own or key in getattr(module, '__all__', ())):
        yield f'{short}:{key}', thing
        members = vars(thing) if inspect.isclass(thing) and is_own else ()
        for member in (one for one in members if one[0] != '_' or one == '__call__'):
          if member not in getattr(thing, '__dataclass_fields__', ()) and hasattr(thing, member):
            yield f'{short}:{key}.{member}', getattr(thing, member)


if __name__ == '__main__':
  for name, thing in public_names():
    print(name, *parameters_of(thing))
