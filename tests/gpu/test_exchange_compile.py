"""What XLA's GPU compiler makes of the tokens' exchange, within a node and across nodes."""

import re

import pytest

from paxml_moe.compilation import hlo
from paxml_moe.program.collectives import in_use
from paxml_moe.program.collectives.verify import Checker
from tests.compilers import needs_gpu_compiler
from tests.gpu.programs import FULL_REMAT, PLAIN, program_of

pytestmark = [needs_gpu_compiler, pytest.mark.slow]
SIZES = {'NUM_LAYERS': 1, 'NUM_EXPERTS': 16, 'MAX_SEQ_LEN': 4096, 'GLOBAL_BATCH_SIZE': 16}


def forward_pass(topology, mesh, **settings):
  """Evaluation's HLO, which gets only the flags that every function needs."""
  settings |= PLAIN | FULL_REMAT | SIZES | {'MOE_DISPATCH': 'all_to_all'}
  program = program_of('Qwen3Moe30B', TOPOLOGY=topology, ICI_MESH_SHAPE=mesh, **settings)
  lowered = program.eval_step.lower(program.abstract_state.weights, program.abstract_batch())
  text = lowered.compile().as_text()
  return text, hlo.collectives(text, program.homes.nodes.ravel().tolist())


@pytest.mark.parametrize('topology', ['h100-16', 'a100-16'])
def test_within_a_node_it_goes_in_2048_pieces_and_avoids_the_kernel_that_hangs(topology):
  text, found = forward_pass(topology, {'fsdp': 2, 'expert': 8})
  assert {(one.group_size, one.nodes) for one in found if one.op == 'ragged-all-to-all'} == {(8, 1)}
  assert 's64[2048]' in text
  # That kernel writes into NCCL's symmetric memory, a space of its own.
  assert not re.search(r':S\(\d\)\} ragged-all-to-all\(', text)


def test_across_nodes_the_ring_sends_less_between_them_than_the_forced_all_to_all():
  _, ring = forward_pass('h100-16', {'expert': 16})
  _, forced = forward_pass('h100-16', {'expert': 16}, MOE_FORCE_ALL_TO_ALL=True)
  assert 'ragged-all-to-all' not in {one.op for one in ring}
  assert {one.nodes for one in forced if one.op == 'ragged-all-to-all'} == {1}
  between = [sum(one.bytes_between_nodes for one in found) for found in (ring, forced)]
  print(f'Between nodes: {between[0] / 2**20:.0f} MiB, or forced {between[1] / 2**20:.0f} MiB.')
  assert between[1] > 3 * between[0]


def test_each_check_of_a_launch_compiles_to_the_collective_that_it_names():
  mesh = {'TOPOLOGY': 'h100-32', 'ICI_MESH_SHAPE': {'pipeline': 2, 'fsdp': 2, 'expert': 8}}
  settings = PLAIN | {'MOE_DISPATCH': 'all_to_all', 'GRADIENT_ACCUMULATION_STEPS': 2}
  program = program_of('Qwen3Moe30B', mini=True, **mesh, **settings)
  with program.tracing():
    collectives = in_use.of_step(program.blueprint, zero1=False)
  checker = Checker(program.mesh, program.backend, program.xla_flags)
  by_name = {collective.kind.name: collective for collective in collectives}
  assert len(by_name) == 6
  for name, collective in by_name.items():
    op = {'permute': 'collective-permute'}.get(name, name.replace(' ', '-'))
    programs = checker.compile(collective)
    assert [[one.op for one in hlo.collectives(each.as_text())] for each in programs] == [
      [op],
      [],
      [],
    ]
    assert all(each.memory_analysis().temp_size_in_bytes < 2**29 for each in programs)
