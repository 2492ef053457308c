"""This process's rank and GPUs in a Slurm or mpirun job, read from environment variables."""

import logging
import os
import re
from typing import NamedTuple

from paxml_moe.errors import UserError
from paxml_moe.hardware import host

_log = logging.getLogger(__name__)


class Place(NamedTuple):
  launcher: str
  size: int
  rank: int
  local_count: int  # The number of processes on this node.
  local_rank: int
  jax_method: str | None  # JAX's `cluster_detection_method`, if it has one for this launcher.


def find() -> Place | None:
  """Returns None for a single process. mpirun is checked first, as it may run inside Slurm."""

  def numbers(*names: str) -> list[int]:
    return [int(os.environ[name]) for name in names]

  place = None
  if 'OMPI_COMM_WORLD_SIZE' in os.environ:
    names = (f'OMPI_COMM_WORLD_{name}' for name in ('SIZE', 'RANK', 'LOCAL_SIZE', 'LOCAL_RANK'))
    # JAX finds process 0 through OMPI_MCA_orte_hnp_uri, which Open MPI 5 no longer sets.
    method = 'ompi' if 'OMPI_MCA_orte_hnp_uri' in os.environ else None
    place = Place._make(['mpirun', *numbers(*names), method])
  elif 'MPI_LOCALNRANKS' in os.environ:  # The mpirun of MPICH and of Intel MPI sets this variable.
    found = numbers('PMI_SIZE', 'PMI_RANK', 'MPI_LOCALNRANKS', 'MPI_LOCALRANKID')
    place = Place._make(['mpirun', *found, None])
  elif int(os.environ.get('SLURM_STEP_NUM_TASKS', 1)) > 1:
    count, rank, local_rank = numbers('SLURM_STEP_NUM_TASKS', 'SLURM_PROCID', 'SLURM_LOCALID')
    place = Place('Slurm', count, rank, _slurm_tasks_here(), local_rank, 'slurm')
  return place if place and place.size > 1 else None


def own_gpus(place: Place) -> list[int] | None:
  """The ids of this process's GPUs. [] means all visible, and None defers to JAX_LOCAL_DEVICE_IDS.

  By default JAX takes the one GPU numbered as the local rank. That is wrong if there is one process
  per node, or if each process sees only its own GPU.
  """
  if os.environ.get('JAX_LOCAL_DEVICE_IDS'):
    return None
  seen, sharers = host.count_gpus(), place.local_count
  if sharers == 1 or seen <= 1 or seen == _slurm_gpus_per_task():
    return []
  if seen < sharers:
    raise UserError(
      f'{place.launcher} started {sharers} processes on this node, and this one sees {seen} GPUs. '
      'Start one for each GPU, or one for each node.'
    )
  if seen % sharers:
    _log.warning('%d processes share %d GPUs, so %d stay idle.', sharers, seen, seen % sharers)
  each = seen // sharers
  return list(range(place.local_rank * each, (place.local_rank + 1) * each))


def is_lone_tpu_host() -> bool:
  """Whether the TPU variables list one worker. Then no coordinator is needed.

  On Kaggle, starting one would fail, since the worker's address there is 'local'.
  """
  workers = os.environ.get('TPU_PROCESS_ADDRESSES') or os.environ.get('TPU_WORKER_HOSTNAMES')
  slices = os.environ.get('MEGASCALE_NUM_SLICES') or '1'
  return bool(workers and ',' not in workers and slices == '1')


def _slurm_tasks_here() -> int:
  """The tasks on this node, from Slurm's list for all nodes, such as 8(x3),4."""
  runs = re.findall(r'(\d+)(?:\(x(\d+)\))?', os.environ['SLURM_STEP_TASKS_PER_NODE'])
  by_node = [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))]
  return by_node[int(os.environ['SLURM_NODEID'])]


def _slurm_gpus_per_task() -> int | None:
  """Slurm's GPUs per task. The count may follow a type, as in h100:2."""
  tres = re.search(r'gpu[^,]*', os.environ.get('SLURM_TRES_PER_TASK', ''))
  count = re.search(r'\d+$', os.environ.get('SLURM_GPUS_PER_TASK') or (tres[0] if tres else ''))
  return int(count[0]) if count else None
