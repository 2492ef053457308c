"""GPUs as topologies, as far as that needs no compiler."""

import jax
import pytest

from paxml_moe.compilation import replica_groups
from paxml_moe.compilation.hlo_text import Module
from paxml_moe.config.job import Job, Overrides
from paxml_moe.cost_model import rates, step_time
from paxml_moe.cost_model.step_time import Transfer
from paxml_moe.errors import UserError
from paxml_moe.experiments.families.qwen3 import Qwen3Dense8B, Qwen3Moe30BH100
from paxml_moe.experiments.quickstart import Quickstart
from paxml_moe.hardware import host, topologies
from paxml_moe.planning.search import candidates


@pytest.mark.parametrize('name', ['h100-12', 'h100-0', 'h100', 'b200-800000', 'H100-8'])
def test_a_count_that_is_no_whole_nodes_is_refused(name):
  with pytest.raises(UserError, match='whole nodes|Did you mean h100'):
    topologies.find(name)


def test_quickstart_computes_in_bfloat16_on_a_gpu_only(monkeypatch):
  def dtype(**settings):
    return Job.create(Quickstart, Overrides(settings)).task.model.fprop_dtype

  assert (dtype(), dtype(TOPOLOGY='v5p-8'), dtype(TOPOLOGY='h100-1')) == ('float32',) * 2 + (
    'bfloat16',
  )
  monkeypatch.setattr(jax, 'default_backend', lambda: 'gpu')
  assert dtype() == 'bfloat16'


@pytest.mark.slow
def test_without_the_compiler_one_line_says_what_to_install(launch, monkeypatch):
  monkeypatch.setattr(host, 'has_cuda_plugin', lambda: False)
  flags = ['--fdl.TOPOLOGY=h100-16', '--fdl.ICI_MESH_SHAPE={fsdp: 16}', '--fdl.NUM_LAYERS=1']
  status, _, printed = launch(*flags, '--mode=describe')
  assert status == 0 and '90% of 79.11 GiB' in printed and '450 GB/s' in printed
  status, _, printed = launch(*flags, '--mode=compile')
  assert status == 1 and printed.endswith("pip install '.[cuda]'\n") and printed.count('\n') == 1
  status, result, printed = launch(*flags, '--fdl.FPROP_DTYPE=bfloat16')
  assert status == 0 and not result['compiled'] and 'XLA fallback, because' in printed


@pytest.mark.slow
def test_plan_says_what_fits_a_smaller_gpu():
  def fits(gpu):
    """Qwen3's 8B weights take 15.3 GiB in bfloat16, so 56 of its layers take 22.4."""
    settings = {'LORA_RANK': 4, 'NUM_LAYERS': 56, 'GLOBAL_BATCH_SIZE': 1, 'MAX_SEQ_LEN': 256}
    mesh = {'TOPOLOGY': f'{gpu}-1', 'ICI_MESH_SHAPE': {'fsdp': -1}}
    job = Job.create(Qwen3Dense8B, Overrides(settings | mesh))
    return any(one.setting.fits for one in candidates(job, 1, job.task.mesh.target.chip, []))

  assert fits('l40s') and not fits('rtx4090')


def test_a_nodes_gpus_share_what_it_gathers_but_not_what_they_exchange():
  chip, whole = topologies.find('h100-16').chip, 16 * 50e9
  gather = Transfer(whole * 15 / 16, 16, overlapped=False, nodes=2)
  # A node lacks half of the result, and fetches it over eight adapters of 50 GB/s.
  assert gather.bytes_between_nodes == pytest.approx(whole / 2 / 8)
  exchange = gather._replace(is_all_to_all=True)
  assert exchange.bytes_between_nodes == pytest.approx(whole / 2)

  def seconds(transfer):
    work = step_time.Work({}, 0, [transfer])
    return step_time.seconds_by_part(chip, work)[step_time.Part.COLLECTIVES] * rates.LINK

  assert seconds(exchange) == pytest.approx(8)
  assert seconds(exchange._replace(nodes=1)) == pytest.approx(750 / 450)
  # A ragged all-to-all sends the other node its whole buffer, besides the exchange in a node.
  assert seconds(exchange._replace(is_decomposed=True)) == pytest.approx(16 + 750 / 450)


def test_plan_keeps_tokens_within_a_node_and_offers_one_ring():
  job = Job.create(Qwen3Moe30BH100, Overrides({'NUM_LAYERS': 4}))
  found = candidates(job, 16, job.task.mesh.target.chip, fixed=['GRADIENT_ACCUMULATION_STEPS'])
  seconds = {
    (str(one.knobs['ICI_MESH_SHAPE']), one.setting.strategy.dispatch): one.setting.step_seconds
    for one in found
  }
  within, across = "{'fsdp': 2, 'expert': 8}", "{'expert': 16}"
  assert seconds[across, 'ring'] > seconds[within, 'ring']
  assert (within, 'all_to_all') in seconds and (across, 'all_to_all') not in seconds
  assert {dispatch for _, dispatch in seconds} == {'ring', 'all_to_all'}


@pytest.mark.slow
def test_plan_times_a_ragged_exchange_across_nodes_only_for_a_user_who_forces_it():
  knobs = {'NUM_LAYERS': 4, 'MOE_DISPATCH': 'all_to_all', 'GRADIENT_ACCUMULATION_STEPS': 1}

  def planned(**more):
    job = Job.create(Qwen3Moe30BH100, Overrides(knobs | more))
    return [one.setting for one in candidates(job, 16, job.task.mesh.target.chip, knobs | more)]

  wide = {'ICI_MESH_SHAPE': {'expert': 16}}
  free, (across,) = planned(), planned(**wide, MOE_FORCE_ALL_TO_ALL=True)
  assert max(setting.strategy.sizes['expert'] for setting in free) == 8
  assert across.step_seconds > 1.5 * free[0].step_seconds
  (unforced,), (ring,) = planned(**wide), planned(**wide, MOE_DISPATCH='ring')
  assert (unforced.step_seconds, unforced.peak_bytes) == (ring.step_seconds, ring.peak_bytes)
  # The other node gets a row for each of a token's eight experts. In a ring it gets the token once.
  sent = [max(one.bytes_between_nodes for one in each.transfers) for each in (across, ring)]
  assert sent[0] == pytest.approx(8 * sent[1], rel=0.2)


@pytest.mark.parametrize(
  ('groups', 'first'),
  [
    ('{{0,4},{1,5},{2,6},{3,7}}', [0, 4]),
    ('[2,4]<=[8]', [0, 1, 2, 3]),
    ('[4,2]<=[2,4]T(1,0)', [0, 4]),
    ("mesh['a'=2,'b'=4] {'a'}", [0, 4]),
    ("mesh['a'=2,'b'=4] {'b':(1)2}", [0, 2]),
    ("mesh['a'=2,'b'=4] {'a','b':(2)2}", [0, 1, 4, 5]),
    ("mesh['a'=4,'b'=2], device_ids=([2,4]T(1,0)) {'b'}", [0, 4]),
  ],
)
def test_replica_groups_in_each_notation(groups, first):
  line = f'  %sum = f32[] all-reduce(%x), replica_groups={groups}, to_apply=%add'
  module = Module(f'ENTRY %main () -> f32[] {{\n{line}\n}}')
  assert replica_groups.first_group(module.entry.instructions['sum']) == first
