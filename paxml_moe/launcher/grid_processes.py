"""Trains a grid's points, each in its own process: in turn, or side by side with a GPU each."""

import argparse
import collections
import contextlib
import logging
import multiprocessing
import os
import signal
from collections.abc import Iterator, Mapping, Sequence
from multiprocessing import connection
from typing import Any

from paxml_moe.distributed import clusters
from paxml_moe.errors import RunError
from paxml_moe.hardware import host
from paxml_moe.launcher import main
from paxml_moe.utils import activity, scopes

_log = logging.getLogger(__name__)
_VISIBLE = 'CUDA_VISIBLE_DEVICES'

Outcome = dict[str, Any]  # The result of --mode=train, and `error`, which is None on success.


def free_gpus(flags: argparse.Namespace) -> list[str]:
  """The GPUs that a grid may hand out, as CUDA_VISIBLE_DEVICES names them."""
  is_simulated = flags.mini or flags.cpu_devices
  is_in_cluster = flags.server_addr or (flags.num_hosts != 1 and clusters.find())
  first_choice = (host.asked_platforms() or ['cuda'])[0]
  has_gpus = host.has_gpu() and host.has_cuda_plugin() and first_choice in ('cuda', 'gpu')
  if is_simulated or is_in_cluster or not has_gpus:
    return []
  count = host.count_gpus()
  return os.environ.get(_VISIBLE, ','.join(map(str, range(count)))).split(',')[:count]


def train(commands: Mapping[str, list[str]], gpus: Sequence[str] = ()) -> dict[str, Outcome]:
  """Runs each point's command line, by the point's name. With `gpus`, one on each at a time.

  A process of its own gives a point all the memory, and keeps a crash from ending the grid.
  """
  waiting = collections.deque(enumerate(commands, 1))
  idle = collections.deque[str | None](gpus if gpus else (None,))
  running: dict[Any, tuple[str, str | None, Any]] = {}
  outcomes: dict[str, Outcome] = {}
  stops: list[int] = []

  def forward_stop(number: int, _: Any) -> None:
    """Lets the points' processes save before the grid ends."""
    stops.append(number)
    for _, _, process in running.values():
      process.terminate()

  numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
  heeded = [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]
  work = activity.doing('training the grid' if gpus else None, len(commands))
  with scopes.handling_signals(heeded, forward_stop), work as progress:
    while running or (waiting and not stops):
      if waiting and idle and not stops:
        (number, name), gpu = waiting.popleft(), idle.popleft()
        line = 'Point %d of %d: %s' + (f', on GPU {gpu}' if gpu else '')
        _log.info(line if gpu else f'\n{line}', number, len(commands), name)
        receiver, process = _start(commands[name], gpu)
        running[receiver] = name, gpu, process
        if stops:  # The signal came while this process was starting.
          process.terminate()
        continue
      for receiver in connection.wait(list(running)):
        name, gpu, process = running[receiver]
        outcomes[name] = _outcome(receiver, process)
        del running[receiver]
        idle.append(gpu)
        progress.advance(1)
  if stops:
    raise RunError('The grid was stopped. The same command resumes it.')
  return outcomes


def _start(argv: list[str], gpu: str | None) -> tuple[Any, Any]:
  """Returns the pipe on which the result will come, and the process."""
  context = multiprocessing.get_context('spawn')
  receiver, sender = context.Pipe(duplex=False)
  process = context.Process(target=_train_point, args=(argv, sender, gpu is not None))
  with contextlib.nullcontext() if gpu is None else _only_visible(gpu):
    process.start()
  sender.close()
  return receiver, process


def _train_point(argv: list[str], sender: connection.Connection, is_quiet: bool) -> None:
  if is_quiet:  # The logs of several runs would be interleaved. Their warnings still show.
    logging.disable(logging.INFO)
  main.train_grid_point(argv, sender)


def _outcome(receiver: Any, process: Any) -> Outcome:
  try:
    sent = receiver.recv()
  except EOFError:
    sent = {}
  receiver.close()
  process.join()
  died = f'Its process ended with status {process.exitcode}.'
  return dict.fromkeys(('step', 'loss', 'eval_loss', 'best_step')) | {'error': died} | sent


@contextlib.contextmanager
def _only_visible(gpu: str) -> Iterator[None]:
  """A process that starts inside sees only this GPU, even while it imports the user's script."""
  before = os.environ.get(_VISIBLE)
  os.environ[_VISIBLE] = gpu
  try:
    yield
  finally:
    del os.environ[_VISIBLE]
    os.environ.update({} if before is None else {_VISIBLE: before})
