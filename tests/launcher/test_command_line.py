import json
import pathlib
import subprocess
import sys

import pytest

from tests.compilers import needs_tpu_compiler
from tests.jobs.harness import evaluation_in

ROOT = pathlib.Path(__file__).parents[2]


@pytest.mark.parametrize(('flag', 'status'), [('--mode=list', 0), ('--mdoe=list', 2)])
def test_listing_and_a_mistyped_flag_import_no_tensorflow(flag, status):
  command = [sys.executable, '-X', 'importtime', ROOT / 'main.py', flag]
  done = subprocess.run(command, capture_output=True, text=True)
  imported = {line.rpartition('|')[2].strip() for line in done.stderr.splitlines()}
  assert done.returncode == status and 'fiddle' in imported
  assert not imported & {'tensorflow', 'seqio', 'torch', 'orbax'}
  assert 'Quickstart' in done.stdout or 'Did you mean --mode' in done.stderr


@pytest.mark.parametrize(
  ('argv', 'message'),
  [
    (['--mode=trian'], 'Did you mean train'),
    (['--NUM_LAYERS=2'], 'Did you mean --fdl.NUM_LAYERS'),
    (['--fdl.NUM_LAYERS'], 'needs a value'),
    (['--input=x'], '--input is for --mode=report or score or decode'),
    (['--mode=score'], 'needs --input'),
    (['--cpu_devices=0'], 'positive whole number'),
    (['--num_hosts=2'], 'need --server_addr and --host_idx'),
    (['--fdl.TOPOLOGY=v5p-1025', '--mode=describe'], 'Did you mean v5p-1024'),
    (['--fdl.TOPOLOGY=v5p-8', '--mode=train'], 'no accelerator'),
    (['--fdl.ZERO1=true'], 'data axis'),
    (['--fdl.EXPERTS_PER_TOKEN=9', '--mode=describe'], 'Cannot pick 9 experts'),
    (
      ['--fdl.MOE_DISPATCH=dense', '--fdl.MOE_TOKEN_DTYPE=float8_e4m3fn', '--mode=describe'],
      'ring',
    ),
    (['--mode=plan'], 'needs a topology'),
    (['--profile_steps=5-2'], 'FIRST-LAST'),
    (
      ['--fdl.XLA_FLAGS={xla_nonsense: 1}', '--cpu_devices=1'],
      "No such compile option: 'xla_nonsense'",
    ),
    (
      [
        '--fdl.TOPOLOGY=v5p-8',
        '--fdl.ICI_MESH_SHAPE={fsdp: 4}',
        '--fdl.XLA_FLAGS={xla_tpu_enable_sparse_core_collective_offload_all_gathr: None}',
        '--mode=describe',
      ],
      'not a default. Did you mean',
    ),
    (['--mode=eval', '--cpu_devices=1'], 'no checkpoint'),
    (['--mode=sweep', '--fdl.NUM_LAYER=2'], 'Did you mean NUM_LAYERS'),
  ],
)
def test_a_mistake_is_a_short_message_and_status_2(launch, argv, message):
  status, _, printed = launch(*argv)
  assert status == 2 and message in printed and 'Traceback' not in printed


def test_list_gives_names_tags_and_topologies(launch):
  _, result, _ = launch('--mode=list', '--tags=llama4', exp=None)
  topologies = {row['name'].rpartition('.')[2]: row['topology'] for row in result}
  assert topologies['Llama4Explicit128E'] == 'v5p-1024' and topologies['Quickstart'] is None
  assert all('llama4' in row['tags'] for row in result)


def test_describe_counts_the_400b_model_as_a_formula_does(launch):
  _, result, printed = launch('--mode=describe', exp='Llama4Explicit128E')
  assert result['parameters'] == 400_711_848_960
  assert result['active_parameters'] == result['parameters'] - 24 * 127 * 3 * 5120 * 8192
  in_matmuls = result['active_parameters'] - 202_048 * 5120 - 97 * 5120
  attention = 48 * 40 * 2 * 128 * 8193 / 2
  assert result['flops_per_step'] == 6 * 512 * 8192 * (in_matmuls + attention)
  assert result['state_bytes_per_device'] == pytest.approx(12 * 400_711_848_960 / 512, 1e-3)
  assert result['knobs']['NUM_EXPERTS'] == 128 and 'MixtureOfExperts' in printed


def test_describe_compares_two_experiments(launch):
  _, _, printed = launch(
    '--mode=describe', '--against=Quickstart', '--fdl.SEED=4', exp='Quickstart'
  )
  assert 'SEED: 0 -> 4' in printed and 'task.train.seed: 0 -> 4' in printed


def test_mini_trains_in_a_new_folder_each_time_and_eval_repeats_its_figure(launch, tmp_path):
  mini = ['--mini', '--fdl.ICI_MESH_SHAPE={fsdp: -1, expert: 2}']
  results = [launch(*mini)[1] for _ in range(2)]
  first, _ = sorted((tmp_path / 'runs').iterdir())
  rows = list(map(json.loads, (first / 'metrics.jsonl').read_text().splitlines()))
  assert [row['step'] for row in rows] == [1, 2, 3]
  assert (
    results
    == [{name: rows[-1][name] for name in ('step', 'loss', 'eval_loss')} | {'best_step': 3}] * 2
  )
  assert (
    "task.mesh.ici_shape : {'fsdp': -1, 'expert': 2}" in (first / 'model_params.txt').read_text()
  )
  _, evaluated, _ = launch(*mini, '--mode=eval', f'--job_log_dir={first}')
  assert evaluated == evaluation_in(rows[-1]) and evaluated['step'] == 3


@needs_tpu_compiler
def test_an_experiment_with_a_topology_is_compiled_for_it_and_says_so(
  launch, monkeypatch, tmp_path
):
  monkeypatch.setattr('paxml_moe.hardware.host.has_gpu', lambda: False)  # A GPU host would train.
  sizes = ['MODEL_DIMS=128', 'NUM_HEADS=1', 'NUM_KV_HEADS=1', 'MAX_SEQ_LEN=128', 'EXPERT_DIMS=128']
  target = ['TOPOLOGY=v5p-8', 'ICI_MESH_SHAPE={fsdp: 2, expert: 2}', 'FPROP_DTYPE=bfloat16']
  status, result, printed = launch(*(f'--fdl.{setting}' for setting in sizes + target))
  assert status == 0 and 'nothing will be trained' in printed and '--mini' in printed
  assert result['fits'] and result['state_bytes_per_device'] < result['peak_hbm_bytes']
  assert 'all-gather' in {collective['op'] for collective in result['collectives']}
  hlo = (tmp_path / 'runs/Tiny/train_step.hlo.txt').read_text()
  assert 'splash_mha' in hlo and 'grouped_matmul' in hlo
  assert result['recomputed_flops_per_device'] == 0 and 0 < result['estimated_mfu'] < 1


@pytest.mark.slow
@needs_tpu_compiler
def test_a_model_that_does_not_fit_is_status_1_with_its_figures(launch):
  settings = ['TOPOLOGY=v6e-4', 'ICI_MESH_SHAPE={data: 4}', 'MODEL_DIMS=1024', 'VOCAB_SIZE=1.5e6']
  status, result, printed = launch(*(f'--fdl.{setting}' for setting in settings))
  assert status == 1 and 'does not fit' in printed and not result['fits']
  assert result['peak_hbm_bytes'] > result['hbm_capacity_bytes']
  assert 'Optimizer state' in printed and '--fdl.ZERO1=True' in printed


@pytest.mark.slow
def test_selfcheck_passes_on_this_host(launch):
  status, result, _ = launch('--mode=selfcheck', exp=None)
  checked = {row['name'].partition(' (')[0] for row in result if row['passed']}
  kinds = {name.partition(',')[0] for name in checked}
  assert status == 0 and {'attention', 'experts', 'dispatch ring_3d'} <= kinds
  assert {'the delta rule', 'Mamba-2', "mHC's streams"} <= kinds
  assert {'all-reduce over expert', 'ragged all-to-all over expert'} <= kinds


def test_a_users_code_that_exits_with_0_does_not_pass_for_a_finished_run(launch, tmp_path):
  (tmp_path / 'leaves.py').write_text('import sys\nsys.exit()\n')
  status, _, printed = launch(exp='leaves.py:Mine')
  assert status == 1 and 'leaves.py", line 2' in printed
