"""Starts JAX on the platform that the user or the host calls for, or says why it could not."""

import itertools
import logging
import os
from typing import Any

import jax

from paxml_moe.errors import RunError, UserError
from paxml_moe.hardware import host

_log = logging.getLogger(__name__)
_NVIDIA = ('cuda', 'gpu')
# On Blackwell GPUs, cuBLAS 12.8 to 13.1 frees tensor memory twice. JAX only logs a warning.
_BLACKWELL_MAJORS, _CORRUPTING_CUBLAS = (10, 11), range(12_08_00, 13_02_00)


def start_devices() -> list[Any]:
  """The real devices of all processes. Whatever runs on them should get them from here.

  Falling back from a platform to the next is a warning. It is an error if no platform in
  JAX_PLATFORMS starts, if this host's TPUs do not, or if its GPUs do not in a run of several
  processes. If JAX has already started, the same rules apply to the platform that it chose.
  """
  check_tpu_library()
  asked = _asked_platforms()
  present = ['tpu'] if host.has_tpu() else list(_NVIDIA) if host.has_gpu() else []
  wanted = asked or (['cuda', 'cpu'] if 'cuda' in present else present or ['cpu'])
  share = host.gpu_memory_share() if host.has_gpu() and set(wanted) & set(_NVIDIA) else None
  with host.default_gpu_memory_limits():
    failures = _start_first_that_works()
  devices = jax.devices()
  if missed := list(itertools.takewhile(lambda name: not _is_running(name), wanted)):
    request = f'JAX_PLATFORMS={",".join(asked)}'
    reasons = ' '.join(_why_not(name, failures) for name in missed)
    if missed == wanted or ('tpu' in missed and host.has_tpu()):
      # An accelerator that is present but did not start is no user error: a retry may succeed.
      kind = RunError if failures and set(missed) & set(present) else UserError
      raise kind(f'{request} cannot be obeyed. {reasons}' if asked else reasons)
    if asked:
      _log.warning('%s runs on %s. %s', request, wanted[len(missed)], reasons)
    elif jax.distributed.is_initialized():
      raise RunError(f"This host's GPUs did not start. {reasons}")
    else:
      _log.warning(
        'This host has a GPU, but the run is on its CPU. %s If you want the CPU, set '
        'JAX_PLATFORMS=cpu.',
        reasons,
      )
  if share and devices[0].platform == 'gpu':
    _check_cublas(gpu := jax.local_devices()[0])
    limit = (gpu.memory_stats() or {}).get('bytes_limit')
    _log.info(
      "JAX is asked to take %g%% of each GPU's memory%s. XLA_CLIENT_MEM_FRACTION sets that share.",
      *(100 * share, f', and has {limit / 2**30:.1f} GiB' if limit else ''),
    )
  return devices


def check_gpus_started() -> None:
  """Raises if JAX fell back from this host's GPUs to the CPU. `start_devices` has logged why."""
  is_wanted = set(_asked_platforms() or _NVIDIA) & set(_NVIDIA)
  if host.has_gpu() and is_wanted and jax.default_backend() == 'cpu':
    raise RunError("This host's GPUs did not start, and the job's TOPOLOGY needs them.")


def start_simulated_devices(count: int) -> None:
  if (asked := _asked_platforms()) and 'cpu' not in asked:
    _log.warning(
      'JAX_PLATFORMS=%s is ignored: --mini and --cpu_devices run on simulated CPU devices.',
      ','.join(asked),
    )
  host.start_cpu_devices(count)


def leave_tpus() -> bool:
  """Keeps JAX on the CPU, so that this host's TPUs stay free. Returns whether it would use them."""
  if would_take := host.has_tpu() and 'tpu' in (_asked_platforms() or ['tpu']):
    jax.config.update('jax_platforms', 'cpu')
  return would_take


def check_tpu_library() -> None:
  """Raises on a TPU host without libtpu, where JAX would silently train on the CPU."""
  if 'tpu' in (_asked_platforms() or ['tpu']) and host.has_tpu() and not host.has_tpu_library():
    raise UserError(
      "This host has TPUs, but libtpu is not installed: pip install '.[tpu]'. "
      'To leave them idle, set JAX_PLATFORMS=cpu.'
    )


def _asked_platforms() -> list[str]:
  """The platforms that the user asked for. As in JAX, its config wins over JAX_PLATFORMS."""
  configured = jax.config.values.get('jax_platform_name') or jax.config.values['jax_platforms']
  if configured and configured != os.environ.get('JAX_PLATFORMS'):
    return configured.split(',')
  return host.asked_platforms()


def _start_first_that_works() -> list[BaseException]:
  """Starts JAX on the first listed platform that works. Returns the errors, root cause first.

  JAX itself gives up if any entry of JAX_PLATFORMS fails.
  """
  configured = jax.config.values['jax_platforms']
  # On a host with no TPU, 'tpu' is skipped: libtpu would look for a cloud metadata server.
  names = [name for name in (configured or '').split(',') if name != 'tpu' or host.has_tpu()]
  attempts = [','.join(names[first:]) for first in range(len(names))]
  failures: list[BaseException] = []

  def collect(record: logging.LogRecord) -> bool:
    """Captures a plugin's load error. JAX only logs it, and then raises 'unknown backend'."""
    if record.exc_info and record.exc_info[1]:
      failures.append(record.exc_info[1])
    return not record.exc_info

  (logger := logging.getLogger('jax._src.xla_bridge')).addFilter(collect)
  try:
    for attempt in [*attempts, 'cpu']:
      jax.config.update('jax_platforms', attempt)
      try:
        jax.devices()
        break
      except (RuntimeError, AssertionError) as error:  # JAX asserts if no platform is usable.
        failures.append(error)
  finally:
    logger.removeFilter(collect)
    # Restore `jax_platforms`, or later code would take a fallback platform for the user's request.
    jax.config.update('jax_platforms', configured)
  return failures


def _is_running(name: str) -> bool:
  try:
    return jax.devices(name) == jax.devices()
  except RuntimeError:
    return False


def _why_not(name: str, failures: list[BaseException]) -> str:
  """Why a platform did not start, with the remedy if one is known."""
  if name == 'tpu' and not host.has_tpu():
    return 'This host has no TPU. To compile for one, set TOPOLOGY and leave tpu out.'
  if name in _NVIDIA and not host.has_gpu():
    return f'This host has no NVIDIA GPU. To compile for one, set TOPOLOGY and leave {name} out.'
  if name in _NVIDIA and not host.has_cuda_plugin():
    return "JAX's CUDA plugin is not installed: pip install '.[cuda]'."
  if name in _NVIDIA and (visible := os.environ.get('CUDA_VISIBLE_DEVICES')) in ('', '-1'):
    return f'CUDA_VISIBLE_DEVICES={visible!r} hides every GPU: unset it.'
  if not failures:
    return f'JAX had already started, on {jax.default_backend()}.'
  # Cut JAX's advice to empty JAX_PLATFORMS from its message, because that would not help.
  cause = ' '.join(str(failures[0]).partition(' (set JAX_PLATFORMS=')[0].split()).rstrip('.')
  advice = ' Check nvidia-smi, CUDA_VISIBLE_DEVICES, and that the driver suits the cuda extra.'
  return f'JAX could not start {name}: {cause}.{advice if name in _NVIDIA else ""}'


def _check_cublas(device: Any) -> None:
  from jax._src.lib import cuda_versions

  if cuda_versions is None or int(float(device.compute_capability)) not in _BLACKWELL_MAJORS:
    return
  if (version := cuda_versions.cublas_get_version()) in _CORRUPTING_CUBLAS:
    raise UserError(
      f'cuBLAS {version // 10_000}.{version // 100 % 100} can silently corrupt results on an '
      f'{device.device_kind}. It needs 13.2 or newer: in a new environment, pip install '
      "'.[cuda13]', and keep any older CUDA out of LD_LIBRARY_PATH."
    )
