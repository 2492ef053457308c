"""A run from pretrained weights needs data, has a sane length, and names its weights."""

import itertools
import json
import pathlib
import shutil

import fiddle as fdl
import pytest

from paxml_moe.config.job import Job, Overrides
from paxml_moe.data.sources import StreamSource
from paxml_moe.errors import UserError
from paxml_moe.experiments.huggingface.experiment import HuggingFace
from paxml_moe.jobs.folder import JobFolder
from paxml_moe.policy import Policy
from paxml_moe.training.loop import length
from paxml_moe.training.loop.resumption import TrainOptions
from tests import tiny
from tests.jobs import harness
from tests.jobs.make_halfway_jobs import HOME

BASE = {'HF_MODEL': 'base', 'GLOBAL_BATCH_SIZE': 2}


@pytest.fixture(autouse=True)
def _with_a_base_model():
  shutil.copytree(HOME / 'project', '.', dirs_exist_ok=True)


def fine_tune(*flags, status=0, **knobs):
  return harness.launch('job', '--exp=HuggingFace', *flags, status=status, **BASE | knobs)


def with_default_length(**knobs):
  job = Job.create(HuggingFace, Overrides(BASE | knobs), num_devices=1)
  assert length.needs_default(job)
  limits = job.program(1).limits
  return length.with_length_from_data(job, limits, JobFolder('job'), TrainOptions())


def write_full_rows(name, count):
  """Each record fills one row of 32 targets, so steps can be counted by hand."""
  harness.write_examples(name, [{'input_ids': [n % 29] * 33} for n in range(count)])
  return name


class Rows(StreamSource):
  def __init__(self, count):
    self.count = count

  def read(self, seed):
    return ({'input_ids': [1] * 33} for _ in itertools.islice(itertools.count(), self.count))


def test_pretrained_weights_run_on_synthetic_data_only_on_request():
  assert 'no TRAIN_DATA' in fine_tune(status=2).err
  assert 'no EVAL_DATA' in fine_tune('--mode=eval', status=2).err
  error = harness.launch('job', '--exp=SmolLM2', INIT_FROM='first', TOPOLOGY=None, status=2).err
  assert 'no TRAIN_DATA' in error and not pathlib.Path('job').exists()
  fine_tune('--mode=describe')
  fine_tune(TRAIN_DATA='synthetic', EVAL_DATA=None, NUM_TRAIN_STEPS=1)
  assert harness.saved_steps('job') == [1]


def test_a_run_with_no_length_takes_three_epochs_and_resumes_alike():
  knobs = {'TRAIN_DATA': write_full_rows('rows.jsonl', 14), 'SAVE_INTERVAL_STEPS': 10}
  out = fine_tune(**knobs).out
  assert '3 epochs' in out and 'Initial weights: the published model base.' in out
  rows = harness.metrics('job')
  assert (len(rows), rows[-1]['epoch']) == (21, 3)
  assert 'WARMUP_STEPS : 1\n' in pathlib.Path('job/model_params.txt').read_text()
  assert rows[-1]['learning_rate'] == pytest.approx(3e-5)  # The schedule has run its course.

  shutil.rmtree(harness.checkpoint('job', 21))
  assert f'Weights: {harness.checkpoint("job", 20)}.' in fine_tune(**knobs).out
  assert harness.metrics('job') == rows


@pytest.mark.slow
def test_a_default_length_can_be_extended_and_a_given_one_is_kept():
  fine_tune(TRAIN_DATA=write_full_rows('rows.jsonl', 2))
  assert 'NUM_EPOCHS' not in json.loads(pathlib.Path('job/launch.json').read_text())['knobs']
  fine_tune(TRAIN_DATA='rows.jsonl', NUM_TRAIN_STEPS=5)
  assert 'Nothing is left' in fine_tune(TRAIN_DATA='rows.jsonl').out
  fine_tune('--new_phase', TRAIN_DATA=write_full_rows('more.jsonl', 4))
  assert [row['total_weights'] for row in harness.metrics('job')] == [64] * (5 + 6)


def test_a_mixture_ends_when_its_smallest_part_has_had_its_epochs():
  data = {write_full_rows('small.jsonl', 10): 1, write_full_rows('large.jsonl', 1000): 1}
  assert with_default_length(TRAIN_DATA=data).task.train.num_train_steps in range(28, 33)


def test_a_stream_is_read_three_times():
  job = with_default_length(TRAIN_DATA=fdl.Config(Rows, 150))
  assert job.task.train.num_train_steps in (225, 226)


def test_a_large_corpus_keeps_the_default_steps():
  job = with_default_length(TRAIN_DATA=write_full_rows('large.jsonl', 4000), GLOBAL_BATCH_SIZE=1)
  assert (job.task.train.num_train_steps, job.train_input.num_epochs) == (10_000, None)


def test_a_stream_whose_end_is_out_of_reach_needs_a_length(monkeypatch):
  assert with_default_length(TRAIN_DATA=fdl.Config(Rows, None)).task.train.num_train_steps == 10_000
  monkeypatch.setattr(length, '_MOST_SAMPLE_TOKENS', 1000)
  with pytest.raises(UserError, match='needs a length'):
    with_default_length(TRAIN_DATA=fdl.Config(Rows, None))


def test_reinforcement_learning_takes_three_epochs_of_its_prompts():
  knobs = {'OBJECTIVE': 'grpo', 'REWARD': 'rewards.py:vowels', 'GROUP_SIZE': 2}
  job = with_default_length(TRAIN_DATA='prompts.jsonl', MAX_DECODE_STEPS=4, **knobs)
  assert job.train_input.num_epochs == 3


@pytest.mark.parametrize(
  'settings',
  [
    {'NUM_TRAIN_STEPS': 10_000},
    {'task.train.num_train_steps': 10_000},
    {'NUM_EPOCHS': 1},
    {'HF_WEIGHTS': False},
    {'TRAIN_DATA': 'synthetic'},
  ],
  ids=str,
)
def test_any_other_run_keeps_its_length(settings):
  overrides = Overrides.of(BASE | {'TRAIN_DATA': 'chats.jsonl'} | settings)
  assert not length.needs_default(Job.create(HuggingFace, overrides, num_devices=1))


def test_adapters_on_a_random_base_train_only_on_synthetic_data():
  knobs = {'HF_WEIGHTS': False, 'LORA_RANK': 2, 'NUM_TRAIN_STEPS': 1}
  assert 'random weights' in fine_tune(TRAIN_DATA='chats.jsonl', status=2, **knobs).err
  with pytest.raises(UserError, match='random weights'):
    Policy(tiny.Tiny, {'LORA_RANK': 2, 'ICI_MESH_SHAPE': {'fsdp': -1}})
  fine_tune('--mode=describe', TRAIN_DATA='chats.jsonl', **knobs)
  assert 'Initial weights: random' in fine_tune(EVAL_DATA=None, **knobs).out
