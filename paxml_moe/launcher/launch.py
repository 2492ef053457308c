"""What the modes share: the job that the flags describe, its devices, folder and weights."""

import argparse
import contextlib
import dataclasses
import functools
import importlib
import logging
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from paxml_moe import experiment_registry
from paxml_moe.base_experiment import CONVENTIONS, BaseExperiment
from paxml_moe.config import saved
from paxml_moe.config.job import Job, configure
from paxml_moe.config.recipe import Recipe
from paxml_moe.data import tokenizers
from paxml_moe.data.inputs import PackedInput
from paxml_moe.distributed import processes
from paxml_moe.errors import UserError
from paxml_moe.hardware import chips, host, platforms
from paxml_moe.hardware.topologies import Topology
from paxml_moe.hf.peft import PeftAdapters
from paxml_moe.jobs import expert_files, given_data, lora_tokens, restore
from paxml_moe.jobs.checkpoint import Checkpoint, from_newest
from paxml_moe.jobs.folder import JobFolder
from paxml_moe.launcher import compilation_cache, override_flags, runtime
from paxml_moe.launcher.modes import MODES
from paxml_moe.model.model import Weights
from paxml_moe.planning import search
from paxml_moe.program import Program
from paxml_moe.program.host_memory import check_host_memory
from paxml_moe.sharding.mesh import MeshMisfitError, mini_device_count
from paxml_moe.storage import Path
from paxml_moe.training.loop import branching
from paxml_moe.utils import activity
from paxml_moe.utils.formatting import format_mesh

_log = logging.getLogger(__name__)


class WeightsAtStep(NamedTuple):
  weights: Weights
  step: int | None  # The checkpoint's step. None for the experiment's initial weights.


class Launch:
  """The job, its devices, folder and weights. Each is made when a mode first asks for it."""

  def __init__(self, flags: argparse.Namespace, began: float | None = None) -> None:
    importlib.import_module('paxml_moe.experiments').register_all()
    self.flags, self.mode = flags, MODES[flags.mode or 'train']
    self.began = began or time.time()
    self.partial_result: Any = None  # What --json gets if the mode ends in an error.
    self._leaves_tpus = self.mode.devices == 'count' and platforms.leave_tpus()
    self._has_recipe = flags.exp is None and 'exp' in self.mode.needs
    if self._has_recipe:
      self._apply_recipe(self._origin_of(self.folder_called('')).read_recipe())

  def _apply_recipe(self, recipe: Recipe) -> None:
    flags, self.experiment_class = self.flags, recipe.experiment
    given = override_flags.as_flags(recipe.overrides) + ['--mini'] * recipe.mini
    if flags.cpu_devices is None and recipe.cpu_devices is not None:
      flags.cpu_devices = recipe.cpu_devices
      given.append(f'--cpu_devices={recipe.cpu_devices}')
    _log.info("The job folder's experiment: %s.", ' '.join([recipe.experiment.__name__, *given]))
    earlier = recipe.overrides
    if flags.branch_from is not None:
      own_data = given_data.renamed(earlier.knobs, self.folder_called(''))
      earlier = dataclasses.replace(earlier, knobs={**earlier.knobs, **own_data})
    flags.overrides, flags.mini = flags.overrides.over(earlier), flags.mini or recipe.mini

  def _origin_of(self, folder: JobFolder) -> JobFolder:
    """The folder that says how the job began: its own, or the trunk's for a new branch."""
    if self.flags.branch_from is None or folder.has_job:
      return folder
    trunk = JobFolder(self.flags.branch_from)
    branching.newest_in(trunk)  # Raises if there is no checkpoint.
    return trunk

  @functools.cached_property
  def experiment_class(self) -> type[BaseExperiment]:
    if not isinstance(name := self.flags.exp, str):
      return experiment_registry.checked(name)
    is_saved = name.lower().endswith('.json')
    return saved.File(name).experiment() if is_saved else experiment_registry.get(name)

  def join(self) -> None:
    """Connects to the run's other processes, if there are any."""
    if self.mode.configures:
      _ = self._experiment  # Reports a mistyped knob before waiting for the other processes.
    with activity.doing('waiting for the other processes'):
      runtime.join_processes(self.flags)

  @functools.cached_property
  def job(self) -> Job:
    origin = None if self.starts_afresh else self._origin_of(self.folder).path
    conventions = restore.conventions_at(origin) if origin else CONVENTIONS
    model_only = self.mode.model_only or bool(self.flags.tasks)
    job = Job(self._experiment, self.flags.overrides, conventions, model_only)
    job = self._on_all_nodes(job)
    job = expert_files.as_begun(lora_tokens.as_begun(job, origin), origin) if origin else job
    job.log_warnings()
    mesh = job.task.mesh
    if mesh.zero1 and 'ZERO1' in job.overrides.given and mesh.axis_sizes['data'] == 1:
      raise UserError(
        'ZERO1 shards the optimizer over the data axis, and this mesh has none. Add one, as in '
        "--fdl.ICI_MESH_SHAPE=\"{'data': 2, 'fsdp': -1}\"."
      )
    return job

  def _on_all_nodes(self, job: Job) -> Job:
    """Widens an experiment's own TOPOLOGY to all the GPU nodes that it was launched on.

    It is never narrowed, since a missing node is more likely a fault than a wish.
    """
    mesh = job.task.mesh
    is_open = mesh.fixed_size is None and 'TOPOLOGY' not in job.overrides.knobs
    if not (is_open and self.mode.devices == 'all' and (target := mesh.target) and host.has_gpu()):
      return job
    count, is_gpu = len(self.devices), target.chip.platform == self.devices[0].platform == 'gpu'
    if not is_gpu or mesh.dcn_shape or count <= target.num_devices or count % chips.Gpu.per_node:
      return job
    name = Topology(target.chip, count).name
    _log.info('%s is set up for %s, and runs here as %s.', job.name, target.name, name)
    return job.with_derived({'TOPOLOGY': name}, origin='the devices')

  @functools.cached_property
  def devices(self) -> list[Any]:
    """The real or simulated devices of all processes."""
    flags, count = self.flags, self.flags.cpu_devices
    if flags.mini:
      host.favor_compile_time()
      if count is None:
        shapes = (getattr(self._experiment, f'{name}_MESH_SHAPE', None) for name in ('ICI', 'DCN'))
        count = max(mini_device_count(*shapes) // (flags.num_hosts or 1), 1)
    devices = runtime.start(count)
    # Hosts that trust the job folder import its experiment class, and the rest use its saved
    # config. All hosts must make the same choice.
    is_saved = self._has_recipe and issubclass(self.experiment_class, saved.SavedExperiment)
    if self._has_recipe and len(set(processes.gather(is_saved))) > 1:
      raise UserError(
        "Only some of the hosts trust this job folder's code, since the others did not launch the "
        'job. Give every host --exp, or --trust_code.'
      )
    return devices

  @functools.cached_property
  def num_devices(self) -> int:
    if not self._leaves_tpus or self.flags.mini or self.flags.cpu_devices:
      return len(self.devices)
    count = host.count_tpus()
    _log.info("This counts the host's own %d TPU chips. For a pod, set TOPOLOGY.", count)
    return count

  @property
  def has_accelerator(self) -> bool:
    return self.devices[0].platform != 'cpu'

  @property
  def compiler_devices(self) -> list[Any]:
    """The devices of the job's TOPOLOGY, which need not be present, or else the real ones."""
    return self.topology().devices() if self.job.task.mesh.target else self.devices

  def topology(self) -> Topology:
    """The job's TOPOLOGY, for a mode that compiles. It starts JAX, which checks JAX_PLATFORMS."""
    if (target := self.job.task.mesh.target) is None:
      raise UserError(f'--mode={self.flags.mode} needs a topology, as in --fdl.TOPOLOGY=v5p-256.')
    if not host.has_tpu():  # One host of a TPU pod cannot start JAX alone.
      platforms.start_devices()
    return target

  @functools.cached_property
  def abstract_program(self) -> Program:
    """The job on an abstract mesh, as large as its TOPOLOGY, or else as the devices here."""
    target = self.job.task.mesh.target
    return self.job.program(target.num_devices if target else self.num_devices)

  def batch_fields(self, program: Program) -> frozenset[str]:
    record = None if self.starts_afresh else restore.peek_record(self.folder.path)
    data = self.job.train_input.continuing(record.input_position if record else None)
    fields = data.batch_fields(program.limits)
    return fields | {'forced_routed_experts'} if self.flags.forced_routes else fields

  @functools.cached_property
  def unchecked_program(self) -> Program:
    """The job on the devices that are here, whether or not it fits them or its kernels work."""
    target = self.job.task.mesh.target
    if target and not (self.has_accelerator or self.flags.cpu_devices):
      platforms.check_gpus_started()
    if target and (not self.has_accelerator or len(self.devices) != target.num_devices):
      here = f'{len(self.devices)} devices' if self.has_accelerator else 'no accelerator'
      raise UserError(
        f'{self.job.name} is set up for {target.name}, and this run has {here}. Use --mini for a '
        'toy version, or --mode=compile to compile it. To run it here as it is, add '
        '--fdl.TOPOLOGY=None and an ICI_MESH_SHAPE that fits.'
      )
    # Start JAX now. If the compilation cache started it, --cpu_devices would be ignored.
    devices = self.devices
    compilation_cache.keep_compilations()
    with activity.doing('building the model'):
      return self.job.program(devices)

  @functools.cached_property
  def program(self) -> Program:
    """The job on the devices that are here."""
    target = (program := self.unchecked_program).task.mesh.target
    check_host_memory(program, training=False)
    if self.mode is MODES['train']:
      with activity.doing('looking for untrained tokens'):
        job = lora_tokens.with_untrained(self.job, program, self.folder.path)
      if job is not self.job:
        self.job, program = job, job.program(self.devices)
    if target and program.chip is not target.chip:
      _log.warning('TOPOLOGY is %s, but these devices are %s.', target.name, program.backend)
    self.announce(program)
    if isinstance(adapters := program.task.train.initial_adapters, PeftAdapters):
      adapters.check_tokenizer(self.tokenizer)
    with activity.doing('checking the kernels'):
      program.verify_kernels()
    program.verify_collectives()
    return program

  @contextlib.contextmanager
  def explaining_failures(self) -> Iterator[None]:
    """Adds the planner's best meshes to the error for an invalid mesh, if the chip is known."""
    try:
      yield
    except MeshMisfitError as error:
      if 'job' not in vars(self):  # --mode=sweep and --mode=grid never build `self.job`.
        raise
      if target := self.job.task.mesh.target:
        count, chip = target.num_devices, target.chip
      elif 'devices' in vars(self) and (known := chips.of_kind(self.devices[0].device_kind)):
        count, chip = len(self.devices), known
      else:
        raise
      if not (best := search.best_meshes(self.job, count, chip)):
        raise
      offers = ''.join(f'\n  {flags}' for flags in best)
      raise UserError(f"{error.problem} The planner's choices, fastest first:{offers}") from None
    finally:
      # By the end of a run, the warnings about faulty kernels have scrolled away.
      for warning in self.program.kernel_failures if 'program' in vars(self) else ():
        _log.warning('%s', warning)

  @functools.cached_property
  def folder(self) -> JobFolder:
    return self.folder_called(type(self._experiment).__name__)

  def folder_called(self, name: str) -> JobFolder:
    """`--job_log_dir`, or else a folder of this name in runs/."""
    if self.flags.job_log_dir is not None:
      return JobFolder(self.flags.job_log_dir)
    if not self.flags.mini:
      return JobFolder(os.path.join('runs', name))
    if self.flags.num_hosts not in (None, 1):
      raise UserError('With several processes, --mini needs a --job_log_dir that they share.')
    os.makedirs('runs', exist_ok=True)
    prefix = f'{name}-mini-{time.strftime("%Y%m%d-%H%M%S")}-'
    return JobFolder(tempfile.mkdtemp(prefix=prefix, dir='runs'))

  @functools.cached_property
  def input(self) -> PackedInput:
    """The training input, with the reading options of the job folder's checkpoint, if any."""
    record = None if self.starts_afresh else restore.newest_record(self.folder.path)
    return self.job.train_input.continuing(record.input_position if record else None)

  @functools.cached_property
  def tokenizer(self) -> tokenizers.Tokenizer | None:
    return self.input.load_tokenizer()

  @property
  def starts_afresh(self) -> bool:
    return self.flags.mini and self.flags.job_log_dir is None

  @activity.doing('loading the checkpoint')
  def saved_weights(
    self, read: Callable[[Checkpoint], Weights] | None = None, place: Path | None = None
  ) -> WeightsAtStep | None:
    """The weights of the newest checkpoint, if any: all, or those that `read` returns.

    It is sought at `place`, by default the job folder.
    """
    if self.starts_afresh:
      return None

    def load(checkpoint: Checkpoint) -> WeightsAtStep:
      record = restore.check_same_run(checkpoint, self.job, self.unchecked_program)
      restore.check_same_tokenizer(checkpoint, self.input)
      weights = read(checkpoint) if read else restore.read_weights(checkpoint, self.program)
      _log.info('Using the checkpoint %s.', checkpoint.path)
      return WeightsAtStep(weights, record.step)

    return from_newest(place or self.folder.path, load)

  def each_saved_weights(self) -> Iterator[WeightsAtStep]:
    """The weights of every checkpoint of the job, oldest first."""
    for checkpoint in [] if self.starts_afresh else Checkpoint.all_at(self.folder.owner.path)[::-1]:
      yield from filter(None, [self.saved_weights(place=checkpoint.path)])

  @activity.doing('preparing the weights')
  def weights(
    self,
    read: Callable[[Checkpoint], Weights] | None = None,
    initial: Callable[[], Weights] | None = None,
  ) -> WeightsAtStep:
    """The weights of the newest checkpoint, or else the initial ones. The log says which.

    A mode that needs only some of them gives its own functions to load the two kinds.
    """
    if (loaded := self.saved_weights(read)) is not None:
      return loaded
    _log.info("There is no checkpoint, so this uses the experiment's initial weights.")
    if self.flags.job_log_dir is not None:
      _log.warning('%s holds no checkpoint.%s', self.folder.path, self.folder.nearest_job())
    return WeightsAtStep((initial or self.program.initial_weights)(), None)

  def announce(self, program: Program) -> None:
    """Logs the banner. The line on the weights' origin follows when they are loaded."""
    total, mesh = program.blueprint.parameters, format_mesh(program.mesh.shape)
    trainable = program.task.train.learner.count_trainable(program.blueprint)
    share = 'all' if trainable == total else f'{trainable:,} ({trainable / total:.2%})'
    _log.info('%s: %s parameters, %s trainable.', self.job.name, f'{total:,}', share)
    mesh += f', with {program.task.mesh.mode} sharding' if program.mesh.size > 1 else ''
    _log.info('Batches of %d x %d tokens on %s.', program.batch_size, program.seq_len, mesh)
    program.log_kernels()

  @functools.cached_property
  def _experiment(self) -> BaseExperiment:
    knobs, mini = self.flags.overrides.knobs, self.flags.mini
    return configure(self.experiment_class, knobs, mini, lambda: self.num_devices)
