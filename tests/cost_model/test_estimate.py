"""The estimate of a step's time, against measurements and against cases worked out on paper."""

import dataclasses

import pytest

from benchmarks import estimate as comparison
from paxml_moe.cost_model import rates, step_time
from paxml_moe.cost_model.kernel_time import Share, kernel_seconds
from paxml_moe.cost_model.step_time import Part, Transfer, Work
from paxml_moe.experiments.families.qwen3 import Qwen3Moe30B, Qwen3Moe30B8H100
from paxml_moe.hardware import topologies
from paxml_moe.planning import estimates

ONE_LAYER = {'NUM_LAYERS': 1, 'ICI_MESH_SHAPE': {'fsdp': -1}, 'CHECKPOINT_POLICY': 'save_nothing'}


def one_layer(topology='h100-1', **knobs):
  return comparison.setting_of(Qwen3Moe30B, TOPOLOGY=topology, **ONE_LAYER | knobs)


def added_seconds(topology, *transfers, **offloaded):
  """What the transfers add to a forward pass of 1 s and a backward pass of 3."""
  work = Work({Part.DENSE: 4}, 1, transfers, **offloaded)
  return sum(step_time.seconds_by_part(topologies.find(topology).chip, work).values()) - 4


def test_a_pass_hides_only_its_own_overlapped_traffic():
  a_second = rates.LINK * 600e9
  hidden = Transfer(2 * a_second, 512, overlapped=True)
  assert added_seconds('v5p-1024', hidden) == 0
  assert added_seconds('v5p-1024', hidden._replace(is_forward=True)) == pytest.approx(1)
  assert added_seconds('v5p-1024', hidden._replace(overlapped=False)) == pytest.approx(2)
  # Four devices lie along one of the torus's three axes.
  assert added_seconds('v5p-1024', hidden._replace(group_size=4)) == pytest.approx(6 - 3)
  assert added_seconds('v5p-8', offloaded_activations=rates.LINK * 32e9) == pytest.approx(1)
  assert 0 < added_seconds('h100-8', Transfer(rates.LINK * 450e9, 8, overlapped=True)) < 1


def test_the_range_runs_from_free_overlap_to_none_and_is_wider_on_an_unmeasured_chip():
  work = Work({Part.DENSE: 4}, 1, [Transfer(rates.LINK * 450e9, 8, overlapped=True)])
  h100 = topologies.find('h100-8').chip
  known = step_time.estimate(h100, work)
  unknown = step_time.estimate(dataclasses.replace(h100, name='other'), work)
  assert (known.low, known.high) == pytest.approx((4 * 0.9, 4 * 1.3 + 1))
  assert unknown.low < known.low < known.seconds == unknown.seconds < known.high < unknown.high
  assert known.unmeasured == (Part.COLLECTIVES,) and Part.DENSE in unknown.unmeasured


@pytest.mark.slow
@pytest.mark.parametrize(
  ('tokens', 'width', 'hidden', 'experts', 'top_k', 'teraflops'),
  [
    (8192, 1024, 512, 32, 8, 491),
    (8192, 2048, 768, 128, 8, 500),
    (32768, 2048, 768, 128, 8, 562),
    (8192, 2880, 2880, 32, 4, 632),
    (8192, 4096, 14336, 8, 2, 656),
  ],
)
def test_an_expert_layer_runs_at_the_rate_measured_on_an_h200(
  tokens, width, hidden, experts, top_k, teraflops
):
  sizes = {
    'MODEL_DIMS': width,
    'EXPERT_DIMS': hidden,
    'NUM_EXPERTS': experts,
    'EXPERTS_PER_TOKEN': top_k,
  }
  strategy = one_layer('h200-1', **sizes).strategy
  passes = kernel_seconds(strategy.workload, strategy.chip, Share(tokens))[Part.EXPERTS]
  flops = 18 * tokens * top_k * width * hidden
  assert flops / (passes.forward + passes.backward) / 1e12 == pytest.approx(teraflops, rel=0.12)


@pytest.mark.slow
@pytest.mark.parametrize(
  ('heads', 'width', 'milliseconds'), [(16, 64, (0.20, 0.49)), (32, 128, (0.48, 1.48))]
)
def test_attention_takes_the_time_measured_on_an_h100(heads, width, milliseconds):
  strategy = one_layer(NUM_HEADS=heads, DIMS_PER_HEAD=width).strategy
  seconds = kernel_seconds(strategy.workload, strategy.chip, Share(8192))[Part.ATTENTION][:2]
  assert [1e3 * time for time in seconds] == pytest.approx(milliseconds, rel=0.01)


# The last prototype merged its adapters into 58 GB of experts at every step, which we do not.
@pytest.mark.slow
@pytest.mark.parametrize('step', comparison.PROTOTYPES[:-1], ids=lambda step: step.name)
def test_a_step_is_within_a_fifth_of_the_prototypes_measured_time(step):
  seconds = comparison.prototype_setting(step).step_seconds
  assert 1e3 * seconds == pytest.approx(step.milliseconds, rel=0.2)


@pytest.mark.slow
def test_the_range_for_one_node_holds_the_best_published_speed():
  setting = comparison.setting_of(Qwen3Moe30B8H100)
  tokens = setting.strategy.rows * 4096 / 8
  assert setting.estimate.low < tokens / 12_040 < setting.estimate.high


@pytest.mark.slow
def test_each_setting_slows_the_part_that_it_changes():
  plain = one_layer().estimate
  assert not plain.unmeasured  # With or without the cuda extra here.
  for knobs, part in [
    ({'PLAIN_KERNELS': 'experts'}, Part.EXPERTS),
    ({'PLAIN_KERNELS': 'attention'}, Part.ATTENTION),
    ({'OPTIMIZER': 'muon'}, Part.OPTIMIZER),
  ]:
    other = one_layer(**knobs).estimate
    assert other.parts[part] > 2 * plain.parts[part] and other.unmeasured == (part,)


@pytest.mark.slow
def test_the_experts_kernels_follow_the_planned_mesh_and_not_the_traced_one():
  narrow = one_layer('h100-8', ICI_MESH_SHAPE={'tensor': 8})  # 768 / 8 is too narrow for them.
  wide = dataclasses.replace(narrow, strategy=narrow.strategy.with_mesh(ici_shape={'fsdp': 8}))
  assert Part.EXPERTS in narrow.estimate.unmeasured
  assert Part.EXPERTS not in wide.estimate.unmeasured


@pytest.mark.slow
def test_plan_and_lower_give_one_estimate_and_name_a_chip_that_was_never_measured(launch):
  flags = ['--fdl.TOPOLOGY=v5p-8', '--fdl.ICI_MESH_SHAPE={fsdp: 4}']
  _, (best, *_), planned = launch('--mode=plan', '--top=0', *flags)
  _, lowered, printed = launch('--mode=lower', *best['overrides'])
  assert all(best[key] == lowered[key] for key in estimates.as_json(None))
  seconds, (low, high) = best['estimated_step_seconds'], best['estimated_step_seconds_range']
  assert sum(best['estimated_seconds_by_part'].values()) == pytest.approx(seconds)
  assert low < seconds < high
  assert all('nothing was measured on the v5p' in text for text in (planned, printed))


@pytest.mark.slow
def test_plan_turns_on_prefetching_where_fsdp_would_wait_and_counts_its_memory(launch):
  flags = ['--exp=Qwen3Moe30B', '--fdl.TOPOLOGY=h100-8', '--fdl.NUM_LAYERS=4']
  flags += ['--fdl.ICI_MESH_SHAPE={fsdp: 8}', '--fdl.CHECKPOINT_POLICY=save_nothing']
  (free, *_), (plain, *_) = (
    launch('--mode=plan', '--top=0', *flags, *more)[1]
    for more in ([], ['--fdl.PREFETCH_WEIGHTS=False'])
  )
  assert '--fdl.PREFETCH_WEIGHTS=True' in free['overrides']
  waits = [row['estimated_seconds_by_part']['collectives'] for row in (free, plain)]
  assert waits[0] < waits[1] / 2
  a_layers_experts = 3 * 128 * 2048 * 768 * 2
  assert free['estimated_hbm_bytes'] - plain['estimated_hbm_bytes'] > a_layers_experts
  lowered = launch('--mode=lower', '--exp=Qwen3Moe30B', *free['overrides'])[1]
  assert lowered['estimated_step_seconds'] == free['estimated_step_seconds']


@pytest.mark.slow
def test_plans_flags_give_its_estimate_where_prefetching_follows_the_mesh(launch):
  flags = ['--exp=Mixtral8x7B', '--fdl.TOPOLOGY=h100-16', '--fdl.NUM_LAYERS=4']
  _, rows, _ = launch('--mode=plan', '--top=0', *flags, '--fdl.GRADIENT_ACCUMULATION_STEPS=1')
  row = next(row for row in rows if row['mesh'] == {'fsdp': 2, 'expert': 8})
  assert '--fdl.PREFETCH_WEIGHTS=True' in row['overrides']
  lowered = launch('--mode=lower', '--exp=Mixtral8x7B', *row['overrides'])[1]
  assert lowered['estimated_step_seconds'] == row['estimated_step_seconds']


@pytest.mark.parametrize(('accumulation', 'share'), [(1, 1 / 3 + 2 / 3 * 0.2), (2, 1)])
def test_replicas_expose_the_backward_pass_of_fsdp_unless_they_accumulate(accumulation, share):
  knobs = {'NUM_LAYERS': 2, 'TOPOLOGY': 'h100-24', 'GRADIENT_ACCUMULATION_STEPS': accumulation}
  setting = comparison.setting_of(Qwen3Moe30B8H100, **knobs)
  of_fsdp = [transfer for transfer in setting.transfers if transfer.group_size == 8]
  hidden = sum(transfer.bytes for transfer in of_fsdp if transfer.overlapped)
  assert hidden / sum(transfer.bytes for transfer in of_fsdp) == pytest.approx(share)
