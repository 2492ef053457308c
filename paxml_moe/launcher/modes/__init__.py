"""The launcher's modes. Each is a module here whose `run(launch)` returns its JSON result."""

from typing import Literal, NamedTuple


class Mode(NamedTuple):
  """What a mode does, and what it needs.

  Attributes:
    devices: 'all' runs on the devices of all processes, and 'own' in this process alone. 'count'
      needs only the devices' number, and so leaves a host's TPUs free.
    needs: The flags that must be given.
    configures: Whether it builds an experiment, and so accepts overrides.
    model_only: Whether it never computes the objective, and so needs no teacher or reference.
  """

  summary: str
  devices: Literal['all', 'own', 'count']
  needs: tuple[str, ...] = ('exp',)
  configures: bool = True
  model_only: bool = False


_WRITES, _CONVERTS = ('exp', 'output'), ('exp', 'input', 'output')
MODES = {
  'train': Mode('train, evaluate at intervals, and save', 'all'),
  'grid': Mode('train each point of a grid, and rank them', 'own', ('exp', 'grid')),
  'report': Mode('an HTML page of the job folders that follow', 'count', (), configures=False),
  'eval': Mode('evaluate the newest checkpoint', 'all'),
  'describe': Mode('print the knobs, layers, shardings and sizes', 'count'),
  'compile': Mode('compile the training step for its topology', 'own'),
  'lower': Mode('the same with no compiler: lower it, and estimate', 'own'),
  'plan': Mode('find the fastest mesh, remat, offload and chunks for a topology', 'own'),
  'score': Mode('log-probabilities and routes of given tokens', 'all', _CONVERTS, model_only=True),
  'experts': Mode("each expert's load on given data", 'all', ('exp', 'input'), model_only=True),
  'decode': Mode('sample continuations', 'all', model_only=True),
  'chat': Mode('a conversation in the terminal', 'all', model_only=True),
  'export': Mode('write a Hugging Face model folder', 'all', _WRITES, model_only=True),
  'preview': Mode(
    'show the training examples as the model sees them, and count them', 'count', model_only=True
  ),
  'tokenize': Mode('tokenize the training data into a folder', 'count', _WRITES, model_only=True),
  'list': Mode('list the registered experiments', 'count', (), configures=False),
  'sweep': Mode('run the regression checks over the registry', 'own', ()),
  'selfcheck': Mode('check and time every kernel on this hardware', 'all', (), configures=False),
}
