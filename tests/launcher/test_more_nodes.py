"""A GPU experiment takes any number of nodes, with no other flag."""

import types

import pytest

from paxml_moe import experiment_registry, experiments
from paxml_moe.config.job import Job, Overrides
from paxml_moe.hardware import host, topologies
from paxml_moe.launcher import flags, runtime
from paxml_moe.launcher.launch import Launch

experiments.register_all()
ON_GPUS = [entry.experiment for entry in experiment_registry.select(tags=['gpu'])]


@pytest.mark.slow
@pytest.mark.parametrize('factor', [2, 3])
@pytest.mark.parametrize('experiment', ON_GPUS, ids=lambda experiment: experiment.__name__)
def test_the_mesh_divides_the_model_on_more_nodes(experiment, factor):
  own = topologies.find(experiment.TOPOLOGY)
  count = own.num_devices * factor
  job = Job.create(experiment, Overrides({'TOPOLOGY': f'{own.chip.name}-{count}'}))
  program = job.program(count)
  replicas = 3 if factor == 3 and program.blueprint.width % 3 else 1
  assert program.mesh.size == count and program.mesh.shape['data'] == replicas
  assert job.task.mesh.zero1 == (replicas > 1)


@pytest.mark.parametrize(
  ('gpus', 'given', 'topology'),
  [
    (32, [], 'h100-32'),
    (24, [], 'h100-24'),
    (8, [], 'h100-16'),
    (32, ['--fdl.TOPOLOGY=h100-16'], 'h100-16'),
    (32, ['--fdl.ICI_MESH_SHAPE={fsdp: 16}'], 'h100-16'),
    (32, ['--mode=compile'], 'h100-16'),
  ],
)
def test_a_launch_widens_only_a_topology_that_nobody_fixed(
  gpus, given, topology, monkeypatch, tmp_path
):
  monkeypatch.setattr(host, 'has_gpu', lambda: True)
  monkeypatch.setattr(runtime, 'start', lambda _: [types.SimpleNamespace(platform='gpu')] * gpus)
  argv = ['--exp=Qwen3Moe30BH100', '--fdl.NUM_LAYERS=1', f'--job_log_dir={tmp_path}', *given]
  job = Launch(flags.parse(argv)).job
  assert job.task.mesh.topology == topology
  assert job.train_input.batch_size == 2 * int(topology.removeprefix('h100-'))
