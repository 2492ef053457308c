"""Registered experiments, compiled for GPUs."""

import math

import jax
import pytest

from paxml_moe import experiment_registry, experiments
from paxml_moe.compilation.step import StepWork, compile_step
from paxml_moe.config.job import Job, Overrides
from paxml_moe.hardware.chips import GIB

experiments.register_all()

PLAIN = {'PLAIN_KERNELS': 'all'}
FULL_REMAT = {'CHECKPOINT_POLICY': 'save_nothing'}


def needs_devices(mesh):
  if math.prod(mesh.values()) > jax.device_count():
    pytest.skip('not run: this host has too few GPUs')


def job_of(name, mini=False, **settings):
  return Job.create(experiment_registry.get(name), Overrides(settings), mini)


def program_of(name, mini=False, **settings):
  job = job_of(name, mini, **settings)
  return job.program(job.task.mesh.target.devices())


def compiled(program):
  """With `-rP`, pytest shows the figures that the manual gives."""
  step = compile_step(program)
  work, model = StepWork.of(step.hlo, program), program.flops_per_step / program.mesh.size
  sizes = {
    'state': program.state_bytes_per_device,
    'peak': step.peak_bytes,
    'host': step.host_bytes,
    'sent': work.bytes_sent,
    'all-reduced': all_reduced_bytes(work),
  }
  print(*(f'{name} {size / GIB:.3f} GiB,' for name, size in sizes.items()), end=' ')
  print(f'FLOPs {work.flops.executed / model:.2f}, recomputed {recomputed_share(work):.1%}')
  return step, work


def all_reduced_bytes(work):
  return sum(one.bytes_sent for one in work.collectives if one.op == 'all-reduce')


def recomputed_share(work):
  return work.flops.recomputed / work.flops.executed
