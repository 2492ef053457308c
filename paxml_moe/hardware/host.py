"""What hardware this host has, decided from local files and variables alone.

libtpu and Google's client libraries ask the cloud metadata server about the machine. Off a TPU
host that request can only hang or leak, so the package switches it off before JAX starts.
"""

import contextlib
import functools
import glob
import importlib.metadata
import importlib.util
import math
import multiprocessing
import os
import pathlib
import re
import sys
import threading
from collections.abc import Iterator

from paxml_moe.errors import UserError

# XLA's default CPU schedule runs independent loops concurrently. One device's collective can then
# be matched with another device's from a different loop. The memory-optimized schedule reuses
# buffers between the loops, which forces them into the same order on every device.
ORDERED_CPU_SCHEDULE = {'xla_cpu_scheduler_type': 'CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED'}

_THREADS_PER_SIMULATED_DEVICE = 4
_GPU_MEMORY_SHARE = 0.9  # JAX takes 0.75 of a GPU by default. CUDA and NCCL need the last 10%.
_GPU_MEMORY_VARIABLES = ('XLA_CLIENT_MEM_FRACTION', 'XLA_PYTHON_CLIENT_MEM_FRACTION')
# This variable records a replaced JAX_PLATFORMS as 'OLD>NEW', so child processes can read OLD.
_REPLACED_PLATFORMS = 'PAXML_MOE_REPLACED_PLATFORMS'
_GOOGLE_PCI_VENDOR = '0x1ae0'
_TPU_PCI_DEVICES = {'0x0027', '0x0056', '0x005e', '0x0062', '0x0063', '0x006f', '0x0076'}


def has_tpu() -> bool:
  return count_tpus() > 0


def count_tpus() -> int:
  def is_tpu(device: pathlib.Path) -> bool:
    with contextlib.suppress(OSError):
      vendor, model = ((device / name).read_text().strip() for name in ('vendor', 'device'))
      return vendor == _GOOGLE_PCI_VENDOR and model in _TPU_PCI_DEVICES
    return False

  return sum(map(is_tpu, map(pathlib.Path, glob.glob('/sys/bus/pci/devices/*'))))


def has_gpu() -> bool:
  return bool(glob.glob('/dev/nvidia[0-9]*')) or os.path.exists('/dev/dxg')


def has_rdma() -> bool:
  """Whether InfiniBand, RoCE or EFA devices can be opened from here."""
  return bool(glob.glob('/dev/infiniband/uverbs*'))


def count_gpus() -> int:
  """How many GPUs this process may use."""
  if (visible := os.environ.get('CUDA_VISIBLE_DEVICES')) is not None:
    return len([name for name in visible.split(',') if name not in ('', '-1')])
  return len(glob.glob('/dev/nvidia[0-9]*'))


def has_tpu_library() -> bool:
  """Whether JAX will find libtpu, which is both the TPU's runtime and its compiler."""
  return bool(os.environ.get('TPU_LIBRARY_PATH') or importlib.util.find_spec('libtpu'))


def prepare_environment() -> None:
  """Sets the variables that JAX, libtpu and TensorFlow read when they start."""
  os.environ.setdefault('TF_CPP_MIN_LOG_LEVEL', '3')
  os.environ.setdefault('TF_ENABLE_ONEDNN_OPTS', '0')
  os.environ.setdefault('EPATH_USE_TF', 'false')  # Orbax reads gs:// with gcsfs, not TensorFlow.
  if has_tpu():
    return
  os.environ['TPU_SKIP_MDS_QUERY'] = '1'
  os.environ.setdefault('NO_GCE_CHECK', 'true')
  asked = asked_platforms()
  allowed = ','.join(name for name in asked if name != 'tpu')
  platforms = allowed or ('cuda,cpu' if has_gpu() and has_cuda_plugin() else 'cpu')
  os.environ['JAX_PLATFORMS'] = platforms
  os.environ[_REPLACED_PLATFORMS] = f'{",".join(asked)}>{platforms}'
  if 'jax' in sys.modules and not sys.modules['jax'].config.jax_platforms:
    sys.modules['jax'].config.update('jax_platforms', platforms)


def asked_platforms() -> list[str]:
  """The user's JAX_PLATFORMS, as it was before `prepare_environment` replaced it."""
  current = os.environ.get('JAX_PLATFORMS', '')
  theirs, _, ours = os.environ.get(_REPLACED_PLATFORMS, '').partition('>')
  return [name for name in (theirs if current == ours else current).split(',') if name]


def prepare_tpu_compiler() -> None:
  """Lets libtpu load as a compiler only, on a host that has no TPU to describe itself."""
  if has_tpu():
    return
  os.environ.setdefault('TPU_ACCELERATOR_TYPE', 'v5p-8')
  os.environ.setdefault('TPU_WORKER_HOSTNAMES', 'localhost')
  os.environ.setdefault('TPU_WORKER_ID', '0')
  os.environ.setdefault('ALLOW_MULTIPLE_LIBTPU_LOAD', '1')


def has_cuda_plugin() -> bool:
  return any('cuda' in entry.name for entry in importlib.metadata.entry_points(group='jax_plugins'))


def gpu_memory_share() -> float:
  """How much of each GPU's memory JAX takes. With unified memory, it may be above 1."""
  given = list(filter(os.environ.get, _GPU_MEMORY_VARIABLES)) or _GPU_MEMORY_VARIABLES[:1]
  if len(given) > 1:
    raise UserError(f'JAX refuses {" and ".join(given)} together. Unset the second.')
  return number_in(given[0], _GPU_MEMORY_SHARE, "a share of a GPU's memory, such as 0.9")


@contextlib.contextmanager
def default_gpu_memory_limits() -> Iterator[None]:
  """Sets the default device and pinned host memory limits, for a GPU back end started inside."""
  with (
    _default_variable(_GPU_MEMORY_SHARE, *_GPU_MEMORY_VARIABLES),
    # Raises XLA's limit on pinned host memory from 64 GiB to all RAM. It pins only what it uses.
    _default_variable(memory_bytes() // 2**30, 'XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB'),
  ):
    yield


def memory_bytes() -> int:
  return os.sysconf('SC_PAGE_SIZE') * os.sysconf('SC_PHYS_PAGES')


def available_memory_bytes() -> int:
  """How much more memory can be used now, within this container's limit if it has one."""

  def field(file: pathlib.Path, name: str) -> int:
    words = file.read_text().split()
    return int(words[words.index(name) + 1])

  available = memory_bytes() // 2  # A guess, for systems other than Linux.
  with contextlib.suppress(OSError, ValueError):
    available = 1024 * field(pathlib.Path('/proc/meminfo'), 'MemAvailable:')
  for group in _control_groups():
    for limit, used in (('memory.max', 'anon'), ('memory.limit_in_bytes', 'total_rss')):
      with contextlib.suppress(OSError, ValueError):  # With no limit, the file says 'max'.
        room = int((group / limit).read_text()) - field(group / 'memory.stat', used)
        available = min(available, max(room, 0))
  return available


def _control_groups() -> Iterator[pathlib.Path]:
  """The folders of the cgroups, of version 1 or 2, that may limit this process's memory."""
  with contextlib.suppress(OSError):
    for line in pathlib.Path('/proc/self/cgroup').read_text().splitlines():
      _, controller, name = line.split(':', 2)
      if controller in ('', 'memory'):
        own = pathlib.PurePath(name.lstrip('/'))
        yield from (pathlib.Path('/sys/fs/cgroup', controller, at) for at in (own, *own.parents))


def start_cpu_devices(count: int) -> None:
  """Starts JAX on this many simulated devices, with enough threads to avoid a deadlock.

  A collective holds a thread of XLA's pool until all its devices have arrived, and one device can
  be in several at once. With XLA's default of one thread per device, none may be left to run the
  devices that the others wait for.
  """
  import jax

  if count > 1:
    _add_xla_flags(' '.join(f'--{name}={value}' for name, value in ORDERED_CPU_SCHEDULE.items()))
  jax.config.update('jax_platforms', 'cpu')
  # If the calling program has already started JAX, the number of devices cannot change.
  with contextlib.suppress(RuntimeError):
    jax.config.update('jax_num_cpu_devices', count)
  threads = max(_THREADS_PER_SIMULATED_DEVICE * count, os.cpu_count() or 1)
  with _default_variable(threads, 'PJRT_NPROC') if count > 1 else contextlib.nullcontext():
    jax.devices()


@contextlib.contextmanager
def _default_variable(value: object, name: str, *synonyms: str) -> Iterator[None]:
  """Sets an unset environment variable for one block, so that no child process inherits it."""
  if any(map(os.environ.get, (name, *synonyms))):
    yield
    return
  os.environ[name] = str(value)
  try:
    yield
  finally:
    del os.environ[name]


def favor_compile_time() -> None:
  """For toy programs that run a few times: the CPU compiler skips most of its optimizations.

  Call it before JAX starts its back end. Flags that the user has set win.
  """
  import jax

  jax.config.update('jax_traceback_in_locations_limit', 0)  # Tracebacks in HLO slow compilation.
  flags = '--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true'
  # XLA aborts on a flag that it does not know, so version-specific flags need a guard.
  if jaxlib_release()[:2] == (0, 10):
    flags += ' --xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1'
  _add_xla_flags(flags)


@functools.cache
def jaxlib_release() -> tuple[int, ...]:
  """Such as (0, 12, 1). It decides which flags XLA knows."""
  return tuple(map(int, re.findall(r'\d+', importlib.metadata.version('jaxlib'))[:3]))


def _add_xla_flags(flags: str) -> None:
  if flags not in (theirs := os.environ.get('XLA_FLAGS', '')):
    os.environ['XLA_FLAGS'] = f'{flags} {theirs}'.strip()


def cache_folder() -> pathlib.Path:
  """The folder for what is costly to compute, and can be computed again."""
  usual = pathlib.Path(os.environ.get('XDG_CACHE_HOME') or os.path.expanduser('~/.cache'))
  return pathlib.Path(os.environ.get('PAXML_MOE_CACHE') or usual / 'paxml_moe')


def number_in(variable: str, default: float, meaning: str) -> float:
  """The positive number in an environment variable. `meaning` is as in 'a number of seconds'."""
  with contextlib.suppress(ValueError):
    if 0 < (number := float(os.environ.get(variable) or default)) < math.inf:
      return number
  raise UserError(f'{variable} must be {meaning}, not {os.environ[variable]!r}.')


def exit_with_parent() -> None:
  """Ends this worker process as soon as the process that started it has gone."""

  def watch(parent: multiprocessing.process.BaseProcess) -> None:
    parent.join()
    os._exit(1)

  threading.Thread(target=watch, args=[multiprocessing.parent_process()], daemon=True).start()
