"""The device and the software that the stages run on.

python -m benchmarks.gpu.machine
"""

import importlib.metadata
import json
import os
import pathlib
import platform
import subprocess
import sys
from collections.abc import Mapping
from typing import Any

from paxml_moe.errors import UserError
from paxml_moe.hardware import host

ROOT = pathlib.Path(__file__).parents[2]
_START_SECONDS = 60
_REHEARSE = 'To rehearse on the CPU, add --toy.'


def environment(toy: bool) -> dict[str, str]:
  """A stage's default: one device, no network, and nothing compiled by an earlier run."""
  return {
    'JAX_ENABLE_COMPILATION_CACHE': '0',
    # Without it, torch loses gigabytes to fragments between its logits and its gradients.
    'PYTORCH_CUDA_ALLOC_CONF': 'expandable_segments:True',
    **os.environ,
    **({'JAX_PLATFORMS': 'cpu'} if toy else {}),
    **with_devices(1, toy),
    'HF_HUB_OFFLINE': '1',
    'PYTHONUNBUFFERED': '1',  # So that a stage that is killed loses none of its log.
  }


def with_devices(count: int, toy: bool) -> dict[str, str]:
  """The variables that show a stage the first `count` GPUs. A rehearsal is shown none."""
  if toy:
    return {'CUDA_VISIBLE_DEVICES': ''}
  visible = os.environ.get('CUDA_VISIBLE_DEVICES')
  gpus = list(map(str, range(count))) if visible is None else visible.split(',')
  return {'CUDA_VISIBLE_DEVICES': ','.join(gpus[:count])}


def count_devices(asked: int | None, toy: bool) -> int:
  """How many devices to use: all of the host's GPUs, or one in a rehearsal, unless `asked`."""
  if toy:
    return asked or 1
  present = max(host.count_gpus(), 1)  # `probe` reports a host that has none.
  if asked and asked > present:
    raise UserError(f'--gpus={asked}, but this host shows only {present}.')
  return asked or present


def probe(variables: Mapping[str, str], toy: bool) -> dict[str, Any]:
  """Describes the machine from a subprocess, since a process that starts JAX holds GPU memory."""
  if not (toy or host.has_gpu()):
    raise UserError(f'This host has no GPU. {_REHEARSE}')
  command = [sys.executable, '-m', 'benchmarks.gpu.machine']
  try:
    ended = subprocess.run(
      command, env=variables, cwd=ROOT, capture_output=True, text=True, timeout=_START_SECONDS
    )
  except subprocess.TimeoutExpired:
    raise UserError(f'JAX did not start within {_START_SECONDS} s.') from None
  if ended.returncode:
    raise UserError('JAX does not start: ' + ended.stderr.strip().rpartition('\n')[2])
  found = json.loads(ended.stdout.splitlines()[-1])
  if not toy and found['platform'] != 'gpu':
    raise UserError(
      f"JAX does not use this host's GPU: check JAX_PLATFORMS and the cuda extra. {_REHEARSE}"
    )
  return found


def _describe() -> dict[str, Any]:
  import jax

  installed = {one.name: one.version for one in importlib.metadata.distributions()}
  return {
    'platform': jax.devices()[0].platform,
    'device': jax.devices()[0].device_kind,
    'cores': len(os.sched_getaffinity(0)),
    'python': platform.python_version(),
    'jax': jax.__version__,
    'tokamax': installed.get('tokamax'),
  }


if __name__ == '__main__':
  print(json.dumps(_describe()))
