"""What is refused, or draws a warning, before anything is compiled."""

import gzip
import json
import os
import pathlib

import jax
import pytest

from paxml_moe.data import records
from paxml_moe.data.chat import ChatTemplate
from paxml_moe.errors import UserError
from paxml_moe.launcher import main
from paxml_moe.training.loop import trainer
from tests import tiny


class ReachedTheStepError(Exception):
  pass


@pytest.fixture
def run(tmp_path, monkeypatch):
  def stop(*_):
    raise ReachedTheStepError

  monkeypatch.chdir(tmp_path)
  monkeypatch.setattr(trainer, '_compile', stop)
  records.notify.cache_clear()
  pathlib.Path('text.jsonl').write_text('{"text": "some words"}\n')
  known = [f'--exp={tiny.__file__}:Tiny', '--cpu_devices=1', '--fdl.VOCAB_SIZE=264']
  return lambda *flags: main.run([*known, *flags])


@pytest.mark.parametrize(
  ('flags', 'warning'),
  [
    ('TRAIN_DATA=text.jsonl TEXT_UNIT=file', 'TEXT_UNIT has no effect on text.jsonl'),
    ('TRAIN_DATA=tokens TEXT_FIELD=body', 'TEXT_FIELD has no effect on tokens'),
    ('TRAIN_DATA=text.jsonl ROUTE_LAYERS=moe', 'ROUTE_LAYERS has no effect'),
    ('TOKENIZER=./missing.model', 'TOKENIZER=./missing.model has no effect on synthetic data'),
    ('WARMUP_STEPS=4', 'never reaches LEARNING_RATE'),
    ('STOP_TOKENS=[264]', 'outside the vocabulary'),
    ('TRAIN_DATA=text.jsonl TEXT_FIELD=text WARMUP_STEPS=3', None),
  ],
)
def test_a_setting_without_effect_draws_a_warning(run, capsys, flags, warning):
  run('--mode=tokenize', '--fdl.TRAIN_DATA=text.jsonl', '--output=tokens')
  with pytest.raises(ReachedTheStepError):
    run(*(f'--fdl.{flag}' for flag in flags.split()))
  printed = capsys.readouterr().err
  assert warning in printed if warning else 'WARNING' not in printed


@pytest.mark.parametrize(
  ('flags', 'message'),
  [
    (['--fdl.ROPE_THETA=0'], 'ROPE_THETA must be above 0'),
    (['--fdl.STOP_TOKENS=[264]', '--fdl.SAMPLE_PROMPT=a'], 'outside the vocabulary'),
    (['--fdl.NUM_LAYERS=100000'], 'NUM_LAYERS must be at most 2048'),
    (['--fdl.task.model.stack_tpl.stage_tpls[0].times=1e9'], 'layers must be at most 2048'),
    (['--fdl.GLOBAL_BATCH_SIZE=1e8'], 'batch size must be at most'),
    (['--fdl.MAX_SEQ_LEN=1e9'], 'MAX_SEQ_LEN must be at most'),
    (['--fdl.MAX_DECODE_STEPS=1e9'], 'MAX_DECODE_STEPS must be at most'),
    (['--fdl.MODEL_DIMS=65536'], 'width of a head must be at most'),
    (['--fdl.MODEL_DIMS=4096', '--fdl.EXPERT_DIMS=1e8'], 'needs at least .* and this host has'),
    (
      [f'--grid.{knob}={list(range(1, 101))}' for knob in ('SEED', 'TOP_K', 'CLIP_NORM')],
      'at most',
    ),
    (['--mode=decode', '--input=text.jsonl', '--output=./text.jsonl'], 'would overwrite --input'),
    (['--mode=decode', '--input=*.jsonl', '--json=text.jsonl'], 'would overwrite --input'),
    (['--json=text.jsonl/result.json'], 'Cannot write'),
    (['--mode=export', '--output=text.jsonl/model'], 'Cannot write'),
  ],
)
def test_it_is_refused_first(run, flags, message):
  with pytest.raises(UserError, match=message):
    run(*flags)


@pytest.mark.skipif(os.geteuid() == 0, reason='No folder is read-only for root.')
def test_a_read_only_folder_is_refused_first(run):
  os.mkdir('shut', 0o500)
  with pytest.raises(UserError, match='Cannot write shut/result.json'):
    run('--json=shut/result.json')


def test_an_archive_of_blank_lines_is_refused(run):
  pathlib.Path('blank.txt.gz').write_bytes(gzip.compress(b'\n' * 2**24))
  with pytest.raises(UserError, match='lines in a row are blank'):
    run('--fdl.TRAIN_DATA=blank.txt.gz')


@pytest.mark.parametrize('depth', [500, 100_000])
def test_a_deeply_nested_config_is_refused(run, depth):
  pathlib.Path('config.json').write_text('{"model_type": ' + '[' * depth + ']' * depth + '}')
  for flags in ['--exp=HuggingFace', '--fdl.HF_MODEL=config.json'], ['--exp=config.json']:
    with pytest.raises(UserError, match='nested more than'):
      run(*flags)


def test_deeply_nested_messages_are_refused():
  message = {'role': 'assistant', 'content': 'a', 'extra': json.loads('[' * 600 + ']' * 600)}
  with pytest.raises(UserError, match='nested more than'):
    ChatTemplate('{{ messages }}', [], {}).render([message], {})


def test_building_a_job_joins_no_cluster(run, monkeypatch):
  def join(*args, **options):
    raise ConnectionError

  monkeypatch.setattr(jax.distributed, 'initialize', join)
  flags = [
    '--server_addr=127.0.0.1:1',
    '--num_hosts=2',
    '--host_idx=0',
    '--fdl.GLOBAL_BATCH_SIZE=None',
  ]
  assert run('--mode=describe', *flags)['parameters']
  with pytest.raises(ConnectionError):
    run(*flags)


_SAMPLING = 'OBJECTIVE=grpo REWARD=rewards.py:score TRAIN_DATA=text.jsonl MAX_DECODE_STEPS=4'


@pytest.mark.parametrize(
  'settings',
  [
    'NUM_TRAIN_STEPS=3000000000',
    'task.train.num_train_steps=3000000000',
    'task.train.summary_interval_steps=1e20',
    'WARMUP_STEPS=3000000000',
    'TOP_K=3000000000',
    'MAX_RECORD_BYTES=1e20',
    'MHC_EXPANSION_RATE=2000000000',
    f'{_SAMPLING} ROLLOUT_STEPS=3000000000',
    f'{_SAMPLING} GLOBAL_BATCH_SIZE={2**20}',
  ],
)
def test_a_size_that_no_run_can_have_is_refused(run, settings):
  with pytest.raises(UserError, match='must be at most'):
    run(*(f'--fdl.{setting}' for setting in settings.split()))
