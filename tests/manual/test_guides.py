"""Runs every block of each guide at toy size, and checks the results that the guide promises."""

import json
import math
import pathlib
import re

import numpy as np
import pytest

from paxml_moe.launcher import runtime
from tests.experiments.harness import read_config, read_tensors
from tests.jobs.harness import metrics, saved_steps
from tests.manual import pages
from tests.manual.reader import GRANITE, QWEN3


def test_each_guide_is_followed_here():
  followed = re.findall(r"= follow\('([\w-]+)'", pathlib.Path(__file__).read_text())
  assert sorted(followed) == sorted(pages.GUIDES)


@pytest.fixture(name='follow')
def follow_to_the_end(follow):
  """Fails a test that stops before its guide does."""
  readers = []

  def start(name, **knobs):
    readers.append(follow(name, **knobs))
    return readers[-1]

  yield start
  assert [step for reader in readers for step in reader.steps] == []


def changed_tensors(first, second):
  """The names of those that differ by more than an export in bfloat16 rounds them."""
  ours, theirs = read_tensors(pathlib.Path(first)), read_tensors(pathlib.Path(second))
  assert ours.keys() == theirs.keys()
  rounded = {name: ours[name].astype(array.dtype) for name, array in theirs.items()}
  return {name for name in ours if not np.array_equal(rounded[name], theirs[name])}


@pytest.mark.slow
def test_pretraining(follow, capsys, monkeypatch):
  reader = follow('pretrain', MAX_SEQ_LEN=64, GLOBAL_BATCH_SIZE=8, NUM_LAYERS=1)
  ids = reader.through('preview')[0]['input_ids']
  first = json.loads(pathlib.Path('corpus/train.jsonl').read_text().partition('\n')[0])
  assert ids == [*(byte + 3 for byte in first['text'].encode()), 1]
  assert reader.through('describe')['knobs']['NUM_EXPERTS'] == 8
  best, _ = reader.through('--grid.')
  assert float(best['point']['LEARNING_RATE']) == 3e-3  # The rate that the guide goes on with.
  assert (
    reader.through('--job_log_dir=runs/mine')['eval_loss'] < best['eval_loss'] < math.log(264) - 2
  )
  assert [run['step'] for run in reader.through('report')] == [400]
  assert reader.through('decode')['step'] == 400 and 'The class' in reader.output
  reader.through('export')
  assert read_config(pathlib.Path('my-moe'))['model_type'] == 'qwen3_moe'
  assert pathlib.Path('my-moe/tokenizer.json').exists()
  monkeypatch.syspath_prepend(pathlib.Path.cwd())  # The second experiment imports the first.
  reader.through('--job_log_dir=runs/chat')
  assert metrics('runs/chat')[-1]['eval_token_accuracy'] > 0.5
  reply = reader.through('--mode=chat')['messages'][1]['content']
  assert reply.isupper() and 'cut off' not in reader.output
  reader.finish()
  assert capsys.readouterr().out.endswith(f'<|user|>hello<|end|><|assistant|>{reply}<|end|>\n')


@pytest.mark.slow
def test_fine_tuning(follow):
  reader = follow('fine-tune', MAX_SEQ_LEN=80, LEARNING_RATE=1e-2)
  reader.through('preview')
  assert re.search(r'<\|assistant\|>⟦{"date": "[\d-]+"}<\|end\|>⟧', reader.output)
  reader.through('--mode=eval')
  before = float(re.search(r'eval_loss ([\d.]+)', reader.output)[1])
  assert reader.through('--job_log_dir=runs/tuned')['eval_loss'] < before - 0.1
  assert metrics('runs/tuned')[-1]['epoch'] == 1
  assert reader.through('decode')['step'] == saved_steps('runs/tuned')[-1]
  reader.through('export')
  assert json.loads(pathlib.Path('adapter/adapter_config.json').read_text())['r'] == 8
  changed = changed_tensors(reader.model_for(GRANITE), 'granite-tuned')
  assert any('input_linear' in name for name in changed)
  assert not any('router' in name or 'embed' in name for name in changed)
  reader.through('runs/big')
  assert 'nf4' in reader.output
  assert any('experts' in name for name in changed_tensors(reader.model_for(QWEN3), 'qwen3-tuned'))


@pytest.mark.slow
def test_post_training(follow):
  reader = follow('post-train', MAX_SEQ_LEN=112, LEARNING_RATE=3e-3)
  reader.through('--job_log_dir=runs/dpo')
  first, *_, last = metrics('runs/dpo')
  assert first['loss'] == pytest.approx(math.log(2)) and last['eval_preference_accuracy'] > 0.5
  assert 0 < reader.through('--mode=eval')['eval_reward'] < 1
  reader.through('--job_log_dir=runs/grpo')
  rows = metrics('runs/grpo')
  assert min(row['uniform_groups'] for row in rows) < 1
  assert all(row['logprob_gap'] < 1e-2 and row['completion_tokens'] <= 16 for row in rows)
  reader.through('--output=granite-rl')
  assert 'Sampled 16 rollouts' in reader.output
  assert changed_tensors(reader.model_for(GRANITE), 'granite-dpo')
  assert changed_tensors('granite-dpo', 'granite-rl')


@pytest.mark.slow
def test_a_new_router(follow):
  reader = follow('router')
  assert reader.through('--mini')['step'] == 3
  checks = reader.through('--mode=sweep')
  assert checks and all(check['passed'] for check in checks)
  assert 'SharpRouter' in pathlib.Path('goldens/Sharp.txt').read_text()
  reader.knobs = {'NUM_TRAIN_STEPS': 20, 'MAX_SEQ_LEN': 32, 'EVAL_DATA': None}
  assert [run['step'] for run in reader.through('report')] == [20] * 3
  soft, sharp = (metrics(f'runs/sharp/SHARPNESS={value}') for value in (1, 2))
  assert soft[0]['top_score'] + 0.1 < sharp[0]['top_score'] and soft[0]['balance_loss'] > 0
  assert soft[-1]['loss'] < soft[0]['loss'] - 1
  assert 'SHARPNESS' in pathlib.Path('routers.html').read_text()


@pytest.mark.slow
def test_going_to_a_cluster(follow):
  reader = follow('cluster')
  reader.through('tokenize')
  best, *_ = reader.through('plan')
  assert math.prod(best['mesh'].values()) == 32 and best['overrides'][0] in reader.output
  lowered = reader.through('lower')
  assert lowered['parameters'] > 30e9 and lowered['estimated_peak_hbm_bytes'] < 70 * 2**30
  assert all(check['passed'] for check in reader.through('selfcheck'))
  reader.through('gcloud')
  rehearsal, slurm, pod = (metrics(f'runs/{name}') for name in ('rehearsal', 'big', 'pod'))
  assert len(slurm) == 3 and slurm == pod and saved_steps('runs/rehearsal') == [3]
  assert [row['loss'] for row in rehearsal] == pytest.approx([row['loss'] for row in slurm], 1e-2)


@pytest.mark.slow
def test_troubleshooting_a_run(follow):
  reader = follow('troubleshoot', MAX_SEQ_LEN=32, NUM_LAYERS=2, EVAL_DATA=None, SAMPLE_PROMPT=None)

  def worst_loss(folder='runs/drill'):
    return max(row['loss'] for row in metrics(folder)[40:])

  reader.through('report')
  healthy, blown_up = metrics('runs/drill')[39]['loss'], worst_loss()
  assert blown_up > 2 * healthy
  assert 'LEARNING_RATE' in pathlib.Path('runs/drill/config_changes.txt').read_text()
  reader.through('--rollback')
  assert worst_loss() < 1.3 * healthy and worst_loss('runs/drill/rolled_back/1') == blown_up
  reader.through('--skip_batches')
  skipping = metrics('runs/drill')
  assert [row['batch'] for row in skipping[43:45]] == [44, 51]
  reader.through('rm -r')
  assert metrics('runs/drill') == skipping
  reader.through('--new_phase')
  assert metrics('runs/drill')[-1]['skipped_records'] > 0
  assert reader.through('save_nothing')['step'] == 80


@pytest.mark.slow
def test_a_scaling_study(follow, monkeypatch):
  start = runtime.start
  monkeypatch.setattr(runtime, 'start', lambda count: start(count or 1))
  reader = follow('study')
  smaller = {'48, 64, 80]': '48]', '320 *': '20 *', '0.0025, 0.005, 0.01, ': '', '1000': '20'}
  smaller |= {'1250 *': '25 *', ': 250': ': 5', 'NUM_LAYERS = 2': 'NUM_LAYERS = 1'}
  for text, small in smaller.items():
    assert any(text in step.text for step in reader.steps)
    reader.steps[:] = [step._replace(text=step.text.replace(text, small)) for step in reader.steps]
  reader.finish()
  study, runs = reader.module.study, reader.module.runs
  assert list(study.fits) == ['dense', 'MoE (2 of 8 experts)']
  assert all(fit['exponent']['value'] > 0 for fit in study.fits.values())
  dense, moe = (runs[f'{kind}-48'].metrics[-1]['flops_seen'] for kind in ('Dense', 'Moe'))
  assert moe == pytest.approx(dense, rel=0.02)
  assert metrics('runs/sizes/Moe-48-short')[:20] == metrics('runs/sizes/Moe-48')[:20]
