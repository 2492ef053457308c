"""How a process joins the others, by what Slurm, mpirun or a TPU host has set."""

import errno
import signal
import socket
import subprocess
import sys
from unittest import mock

import jax
import pytest

from paxml_moe.errors import RunError, UserError
from paxml_moe.hardware import host, platforms
from paxml_moe.launcher import flags, runtime


def slurm(tasks_by_node, rank=5, node=1, local=0, **more):
  return {
    'SLURM_JOB_ID': 1,
    'SLURM_STEP_NODELIST': 'node[1-2]',
    'SLURM_NTASKS': 16,
    'SLURM_STEP_NUM_TASKS': 16,
    'SLURM_PROCID': rank,
    'SLURM_LOCALID': local,
    'SLURM_STEP_TASKS_PER_NODE': tasks_by_node,
    'SLURM_NODEID': node,
    **more,
  }


OPEN_MPI = {
  f'OMPI_COMM_WORLD_{name}': value
  for name, value in {'SIZE': 16, 'RANK': 5, 'LOCAL_SIZE': 8, 'LOCAL_RANK': 5}.items()
}
OPEN_MPI_4 = OPEN_MPI | {'OMPI_MCA_orte_hnp_uri': '1531576320.0;tcp://10.0.0.1:34911'}
MPICH = {'PMI_SIZE': 16, 'PMI_RANK': 5, 'MPI_LOCALNRANKS': 2, 'MPI_LOCALRANKID': 1}
EIGHT = '0,1,2,3,4,5,6,7'


def free_port():
  with socket.create_server(('127.0.0.1', 0)) as free:
    return free.getsockname()[1]


@pytest.fixture
def join(monkeypatch):
  """Gives (processes, index, own GPUs) as JAX is told them. None is alone."""
  joined = []

  def initialize(address=None, count=None, index=None, local_device_ids=None, **_):
    joined.append((count, index, local_device_ids or 'all'))

  def run(variables, *arguments):
    for name, value in variables.items():
      monkeypatch.setenv(name, str(value))
    runtime.join_processes(flags.parse(['--exp=Quickstart', *arguments]))
    return joined.pop() if joined else None

  monkeypatch.setattr(jax.distributed, 'initialize', initialize)
  monkeypatch.setattr(signal, 'signal', lambda *_: None)
  monkeypatch.setattr(platforms, 'check_tpu_library', lambda: None)
  return run


@pytest.mark.parametrize(
  ('variables', 'visible', 'arguments', 'gpus'),
  [
    (slurm('8(x2)', local=5), EIGHT, [], [5]),
    (slurm('1(x16)'), EIGHT, [], 'all'),
    (slurm('8(x2)', local=5, SLURM_GPUS_PER_TASK=1), '0', [], 'all'),
    (slurm('2(x8)', local=1, SLURM_TRES_PER_TASK='cpu=4,gres/gpu:h100=4'), '0,1,2,3', [], 'all'),
    (slurm('8,2(x4)', local=1), EIGHT, [], [4, 5, 6, 7]),
    (OPEN_MPI_4, EIGHT, [], [5]),
    (OPEN_MPI, EIGHT, ['--server_addr=node1:1'], [5]),
    (MPICH, EIGHT, ['--server_addr=node1:1'], [4, 5, 6, 7]),
  ],
)
def test_each_process_joins_with_its_own_gpus(join, variables, visible, arguments, gpus):
  assert join(variables | {'CUDA_VISIBLE_DEVICES': visible}, *arguments) == (16, 5, gpus)


@pytest.fixture
def listens_on(monkeypatch):
  """Gives the address that JAX is told to bind. The name node1 is 127.0.0.1 once it is known."""
  look_up, unknown = socket.getaddrinfo, [socket.gaierror('Not yet')]

  def resolve(name, *rest, **options):
    if name == 'node1' and unknown:
      raise unknown.pop()
    return look_up({'node1': '127.0.0.1'}.get(name, name), *rest, **options)

  def run(variables, *arguments):
    for name, value in variables.items():
      monkeypatch.setenv(name, str(value))
    with mock.patch.object(runtime, '_initialize') as initialize:
      runtime.join_processes(flags.parse(['--exp=Quickstart', *arguments]))
    return initialize.call_args.kwargs['coordinator_bind_address']

  monkeypatch.setattr(socket, 'getaddrinfo', resolve)
  monkeypatch.setattr(runtime.time, 'sleep', lambda _: None)
  return run


def as_first_of_two(address):
  return f'--server_addr={address}', '--num_hosts=2', '--host_idx=0'


def test_the_coordinator_listens_on_the_address_that_is_given_or_detected(listens_on):
  port = free_port()
  assert listens_on({}, *as_first_of_two(f'localhost:{port}')) == f'localhost:{port}'
  on_one_node = slurm('16', rank=0, node=0, JAX_COORDINATOR_PORT=port)
  assert listens_on(on_one_node) == f'node1:{port}'
  own = {'JAX_COORDINATOR_BIND_ADDRESS': f'127.0.0.1:{port}'}
  assert listens_on(own, *as_first_of_two('node1:1')) == f'127.0.0.1:{port}'


def test_an_address_that_the_coordinator_cannot_serve_is_refused(listens_on, monkeypatch):
  with pytest.raises(UserError, match='node1 is the loopback address'):
    listens_on({}, *as_first_of_two(f'node1:{free_port()}'))
  with socket.create_server(('127.0.0.1', 0)) as taken, pytest.raises(RunError, match='in use'):
    listens_on({}, *as_first_of_two(f'127.0.0.1:{taken.getsockname()[1]}'))
  elsewhere = OSError(errno.EADDRNOTAVAIL, 'Cannot assign requested address')
  monkeypatch.setattr(socket, 'create_server', mock.Mock(side_effect=elsewhere))
  with pytest.raises(UserError, match='not this host'):
    listens_on({}, *as_first_of_two('127.0.0.1:9876'))


def test_processes_that_cannot_find_each_other_do_not_train_apart(join):
  with pytest.raises(UserError, match='mpirun started 16 processes.*--server_addr'):
    join(MPICH)
  assert join(MPICH, '--num_hosts=1') is None


def test_a_tpu_host_joins_unless_it_is_alone(join, monkeypatch):
  monkeypatch.setattr(host, 'has_tpu', lambda: True)
  assert join({'TPU_WORKER_HOSTNAMES': 'a,b'}) is not None
  assert join({'TPU_PROCESS_ADDRESSES': 'local'}) is None


_ON_A_TPU_HOST = """
import os, sys
import jax
from paxml_moe.launcher import main
from paxml_moe.hardware import host
host.count_tpus, host.has_tpu_library = lambda: 4, lambda: True
del os.environ['JAX_PLATFORMS']
jax.config.update('jax_platforms', None)
from jax._src import xla_bridge
jax.distributed.initialize = lambda *_, **__: os._exit(3)
xla_bridge._backend_factories['tpu'].factory = jax.distributed.initialize
for mode in '--mode=describe', '--mode=preview', '--mode=tokenize --output=tokens':
  assert main.main(['--exp=Quickstart', '--fdl.TRAIN_DATA=text.txt', *mode.split()]) == 0
"""


def test_modes_that_need_no_chips_leave_those_of_a_tpu_host_alone(tmp_path):
  (tmp_path / 'text.txt').write_text('Some text.\n')
  command = [sys.executable, '-c', _ON_A_TPU_HOST]
  ended = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
  assert ended.returncode == 0, ended.stderr
  assert "the host's own 4 TPU chips" in ended.stdout


_JOINS_ALONE = """
import os, signal, socket, sys, time
from paxml_moe.launcher import runtime
address = f'localhost:{sys.argv[1]}'
options = {'cluster_detection_method': 'deactivate', 'coordinator_bind_address': address}
runtime._initialize(address, 1, 0, **options)
if sys.platform == 'linux':  # Where all of 127.0.0.0/8 is this host.
  assert socket.socket().connect_ex(('127.0.0.2', int(sys.argv[1]))) != 0
os.kill(os.getpid(), signal.SIGTERM)
time.sleep(2)
"""


def test_a_lone_process_that_has_joined_listens_on_one_address_and_ends_on_sigterm():
  ended = subprocess.run([sys.executable, '-c', _JOINS_ALONE, str(free_port())], check=False)
  assert ended.returncode == -signal.SIGTERM
