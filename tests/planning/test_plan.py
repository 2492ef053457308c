import dataclasses
import math
import shlex

import pytest

from paxml_moe.config.job import Job, Overrides
from paxml_moe.cost_model import tuning
from paxml_moe.experiments.families.deepseek import DeepSeekV3Pipeline
from paxml_moe.experiments.families.llama4 import Llama4Explicit128E
from paxml_moe.experiments.families.qwen3 import Qwen3Moe30B
from paxml_moe.planning import advice
from tests import tiny
from tests.compilers import needs_tpu_compiler

SMALL = ['MODEL_DIMS=128', 'NUM_HEADS=1', 'NUM_KV_HEADS=1', 'MAX_SEQ_LEN=128', 'EXPERT_DIMS=128']
ON_V5P = [f'--fdl.{one}' for one in (*SMALL, 'TOPOLOGY=v5p-8', 'FPROP_DTYPE=bfloat16')]


def test_every_listed_setting_is_valid_and_they_come_fastest_first(launch):
  status, rows, printed = launch('--mode=plan', '--top=0', '--fdl.TOPOLOGY=v5p-8')
  seconds = [row['estimated_step_seconds'] for row in rows]
  assert status == 0 and seconds == sorted(seconds) and 'not compiled' in printed
  assert {(row['fits'], row['peak_hbm_bytes']) for row in rows} == {(None, None)}
  # Four devices over five axes: one axis takes them all, or two take two each.
  assert len({str(row['mesh']) for row in rows if 'pipeline' not in row['mesh']}) == 5 + 10
  assert any('--fdl.MOE_DISPATCH=all_to_all' in row['overrides'] for row in rows)
  assert shlex.split(printed.splitlines()[-1])[1:] == rows[0]['overrides']
  for row in rows[0], rows[-1]:
    _, described, _ = launch('--mode=describe', *row['overrides'])
    assert described['knobs']['ICI_MESH_SHAPE'] == row['mesh']


def test_plan_chooses_stages_repeats_and_microbatches_and_gives_their_bubble(launch):
  flags = ['--fdl.TOPOLOGY=v5p-8', '--fdl.NUM_LAYERS=8']
  _, rows, printed = launch('--mode=plan', '--top=0', *flags)
  piped = [row for row in rows if row['pipeline_stages'] > 1]
  assert 'bubble' in printed and {row['pipeline_stages'] for row in piped} == {2, 4}
  assert max(row['pipeline_repeats'] for row in piped) > 1
  for row in piped:
    stages, live = row['mesh']['pipeline'], row['microbatches'] * row['pipeline_repeats']
    assert row['pipeline_bubble'] == pytest.approx((stages - 1) / (live + stages - 1))
  circular = max(piped, key=lambda row: row['pipeline_repeats'])
  _, described, _ = launch('--mode=describe', *circular['overrides'])
  assert described['pipeline_bubble'] == circular['pipeline_bubble'] > 0


@pytest.mark.slow
def test_the_estimate_of_a_pipeline_has_its_state_and_spares_the_slow_links():
  def setting(**knobs):
    job = Job.create(DeepSeekV3Pipeline, Overrides({'NUM_LAYERS': 19, **knobs}))
    return advice.setting_of(job, program := job.program(512), ()), program

  (piped, program), (plain, _) = (
    setting(),
    setting(DCN_MESH_SHAPE={'data': 4}, PIPELINE_REPEATS=1, GRADIENT_ACCUMULATION_STEPS=4),
  )
  assert sum(piped.memory[:2]) == pytest.approx(program.state_bytes_per_device, rel=0.01)
  crossing = [sum(one.bytes_between_nodes for one in each.transfers) for each in (piped, plain)]
  row = 2 * 4096 * 7168 * 2  # Forward and backward, in bfloat16.
  assert crossing[0] == pytest.approx((35 + 2 * 16 * 3 / 4) * row, rel=0.03)
  assert crossing[1] > crossing[0]


def test_plan_keeps_what_the_user_has_fixed_and_skips_what_cannot_work(launch):
  fixed = ['TOPOLOGY=v5p-8', 'GRADIENT_ACCUMULATION_STEPS=2', 'MOE_TOKEN_DTYPE=float8_e4m3fn']
  _, rows, _ = launch('--mode=plan', '--top=0', *(f'--fdl.{one}' for one in fixed))
  assert all({f'--fdl.{one}' for one in fixed} <= set(row['overrides']) for row in rows)
  dispatches = {flag for row in rows for flag in row['overrides'] if 'DISPATCH' in flag}
  assert dispatches == {'--fdl.MOE_DISPATCH=ring', '--fdl.MOE_DISPATCH=ring_3d'}


def test_a_model_too_large_for_any_mesh_is_explained_without_a_compilation(launch):
  status, _, printed = launch('--mode=plan', '--fdl.TOPOLOGY=v5p-8', '--fdl.VOCAB_SIZE=2e9')
  assert status == 1 and 'Compiling' not in printed
  assert 'Optimizer state' in printed and 'A TOPOLOGY twice as large' in printed


@pytest.mark.slow
@needs_tpu_compiler
def test_the_best_plan_compiles_to_the_peak_that_it_reports(launch):
  _, (best, *others), _ = launch('--mode=plan', '--top=1', *ON_V5P)
  assert best['fits'] and {row['fits'] for row in others} == {None}
  _, compiled, _ = launch('--mode=compile', *best['overrides'])
  assert compiled['peak_hbm_bytes'] == best['peak_hbm_bytes']


def test_tokens_a_second_mfu_and_days_follow_from_the_step(launch):
  flags = ['--fdl.TOPOLOGY=v5p-8', '--fdl.ICI_MESH_SHAPE={fsdp: 4}']
  _, (best, *_), printed = launch('--mode=plan', '--top=0', '--tokens=1e12', *flags)
  _, described, _ = launch('--mode=describe', *flags)
  seconds, tokens = best['estimated_step_seconds'], 16 * 16
  assert best['estimated_tokens_per_second'] == pytest.approx(tokens / seconds)
  assert best['estimated_days'] == pytest.approx(1e12 / tokens * seconds / 86_400)
  assert best['estimated_mfu'] == pytest.approx(described['flops_per_step'] / seconds / 4 / 459e12)
  assert 'for 1e+12 tokens' in printed and 'GB/s each way' in printed


def tuned(experiment, fixed=(), **overrides):
  job = Job.create(experiment, Overrides(overrides))
  return tuning.tuned(
    advice.setting_of(job, job.program(job.task.mesh.target.num_devices), ()), fixed
  )


def test_spare_memory_is_spent_on_names_and_a_shortage_is_met_by_offload_or_chunks():
  roomy = tuned(Llama4Explicit128E, NUM_LAYERS=8)
  assert roomy.recomputed_share < 0.1 and 'attention_context' in roomy.remat.policy
  assert not (roomy.host_bytes or roomy.chunk_tokens or roomy.chunk_experts)
  tight = tuned(Llama4Explicit128E, PERCORE_BATCH_SIZE=10)
  assert tight.peak_bytes < tight.strategy.chip.capacity_bytes
  assert tight.host_bytes or tight.chunk_tokens or tight.chunk_experts
  given = tuned(Llama4Explicit128E, tuning.KNOBS, NUM_LAYERS=8)
  assert tuning.knobs_of(given) == dict(
    zip(tuning.KNOBS, ['save_nothing', [], None, None], strict=True)
  )


@pytest.mark.parametrize(
  ('topology', 'inner', 'outer'),
  [
    ('h100-16', {'ICI_MESH_SHAPE': {'fsdp': 2, 'expert': 8}}, {'ICI_MESH_SHAPE': {'expert': 16}}),
    (
      'v5p-16',
      {'ICI_MESH_SHAPE': {'expert': 8}, 'DCN_MESH_SHAPE': {'data': 2}},
      {'ICI_MESH_SHAPE': {'data': 2, 'expert': 4}, 'DCN_MESH_SHAPE': {'expert': 2}},
    ),
  ],
)
def test_tokens_that_leave_their_node_or_slice_take_longer(topology, inner, outer):
  common = {'TOPOLOGY': topology, 'NUM_LAYERS': 4, 'MOE_DISPATCH': 'all_to_all'}
  common['MOE_FORCE_ALL_TO_ALL'] = True
  near, far = (tuned(Qwen3Moe30B, tuning.KNOBS, **common, **mesh) for mesh in (inner, outer))

  def waiting(setting):
    chip = dataclasses.replace(setting.strategy.chip, network_bytes_per_second=math.inf)
    ideal = dataclasses.replace(setting, strategy=dataclasses.replace(setting.strategy, chip=chip))
    return setting.step_seconds - ideal.step_seconds

  assert far.step_seconds > 1.2 * near.step_seconds and waiting(far) > waiting(near)


def test_advice_gives_the_state_that_the_real_layout_has_and_the_largest_saving_first():
  mesh = {'data': 8, 'fsdp': 8, 'expert': 8}
  job = Job.create(Llama4Explicit128E, Overrides({'ICI_MESH_SHAPE': mesh, 'NUM_LAYERS': 4}))
  program = job.program(512)
  lines = advice.explain(job, program, ()).splitlines()
  assert lines[1].split() == ['Weights', f'{program.state_bytes_per_device / 3 / 2**30:.2f}', 'GiB']
  remedies = lines[lines.index('What would help, by estimate:') + 1 :]
  saved = [float(line.split()[-2]) for line in remedies if line.endswith('GiB')]
  assert len(saved) > 2 and saved == sorted(saved, reverse=True)
  assert any('to fsdp' in line for line in remedies)
  assert any('ZERO1=True' in line for line in remedies)


@pytest.mark.parametrize(
  ('mesh', 'offered'), [({'fsdp': 4}, False), ({'data': 2, 'fsdp': 2}, True)]
)
def test_advice_gives_fsdp_only_the_part_of_the_data_axis_within_a_slice(mesh, offered):
  knobs = {'TOPOLOGY': 'v5p-8', 'ICI_MESH_SHAPE': mesh, 'DCN_MESH_SHAPE': {'data': 2}}
  job = Job.create(tiny.Tiny, Overrides(knobs))
  assert ('devices to fsdp' in advice.explain(job, job.program(8), ())) == offered


def test_on_gpus_the_best_row_has_the_policy_that_its_flags_then_get(launch):
  sizes = ['--fdl.MODEL_DIMS=1024', '--fdl.MAX_SEQ_LEN=4096', '--fdl.GLOBAL_BATCH_SIZE=256']
  flags = ['--fdl.TOPOLOGY=h100-1', '--fdl.CHECKPOINT_POLICY=auto', *sizes]
  policies = []
  for fixed in [], ['--fdl.GRADIENT_ACCUMULATION_STEPS=1']:
    best = launch('--mode=plan', '--top=0', *flags, *fixed)[1][0]
    described = launch('--mode=describe', *best['overrides'])[1]
    assert described['auto_policy']['CHECKPOINT_POLICY'] == best['checkpoint_policy']
    policies.append(best['checkpoint_policy'])
  assert policies[0] != policies[1]


@pytest.mark.slow
def test_advice_offers_a_lora_base_the_formats_that_are_smaller():
  knobs = {'LORA_RANK': 4, 'TOPOLOGY': 'l40s-1', 'ICI_MESH_SHAPE': {}, 'NUM_LAYERS': 2}
  job = Job.create(Qwen3Moe30B, Overrides(knobs | {'FROZEN_DTYPE': 'int8'}))
  text = advice.explain(job, program := job.program(1), ())
  (line,) = (line for line in text.splitlines() if 'FROZEN_DTYPE' in line)
  specs = program.blueprint.weights.values()
  matrices = sum(spec.size for spec in specs if spec.quantized and 'experts' in spec.axes)
  flag, _, saved, unit = line.split()
  assert (flag, unit) == ('--fdl.FROZEN_DTYPE=nf4', 'MiB')
  # The scales are padded to whole tiles.
  assert float(saved) == pytest.approx(matrices * (8.25 - 4.25) / 8 / 2**20, rel=0.01)


@pytest.mark.slow
def test_a_lora_step_is_planned_as_two_passes(launch):
  flags = '--mode=plan', '--top=0', *ON_V5P, '--fdl.TOPOLOGY=h100-1', '--fdl.LORA_RANK=2'
  _, (row, *_), _ = launch(*flags)
  settings = dict(flag.removeprefix('--fdl.').split('=') for flag in flags[2:])
  settings = {name: int(text) if text.isdigit() else text for name, text in settings.items()}
  program = Job.create(tiny.Tiny, Overrides(settings)).program(1)
  flops = 2 * program.blueprint.flops_per_row * program.batch_size
  assert row['estimated_mfu'] == pytest.approx(flops / row['estimated_step_seconds'] / 989e12)


def test_advice_offers_no_mesh_that_the_models_width_refuses():
  knobs = {'TOPOLOGY': 'h100-24', 'ICI_MESH_SHAPE': {'data': 3, 'fsdp': 8}, 'NUM_LAYERS': 1}
  job = Job.create(Qwen3Moe30B, Overrides(knobs))
  explained = advice.explain(job, job.program(24), ())
  assert 'devices to fsdp' not in explained and 'twice the fsdp' in explained


@pytest.mark.slow
@pytest.mark.parametrize(('dispatch', 'is_told'), [('all_to_all', True), ('ring', False)])
def test_plan_says_how_to_launch_the_all_to_all_that_it_proposes(launch, dispatch, is_told):
  knobs = ['TOPOLOGY=h100-4', 'ICI_MESH_SHAPE={expert: 4}', f'MOE_DISPATCH={dispatch}']
  _, _, printed = launch('--mode=plan', '--top=0', *(f'--fdl.{one}' for one in knobs))
  assert ('one process for each node' in printed) == is_told
