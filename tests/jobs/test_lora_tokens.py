"""Under LoRA, the rows of new and untrained tokens train by themselves."""

import json

import jax
import numpy as np
import pytest

from paxml_moe import saved_model
from paxml_moe.config.job import Job, Overrides
from paxml_moe.errors import UserError
from paxml_moe.experiments.huggingface.experiment import HuggingFace
from paxml_moe.jobs import lora_tokens
from paxml_moe.jobs.checkpoint import Checkpoint
from paxml_moe.storage import Path
from tests.data import chats
from tests.experiments import harness
from tests.hf.exporting import export, save
from tests.jobs.harness import launch, metrics

TABLES = ('model.embed_tokens.weight', 'lm_head.weight')
SIZE, FLAG = 256 + len(chats.SPECIAL), '--exp=HuggingFace'
END = 256 + chats.SPECIAL.index('<|end|>')


def base_with(folder, size=SIZE + 8, untrained_from=END):
  """A model and a chat tokenizer. The rows from `untrained_from` on are all the same."""
  (config, tensors), random = harness.files_of('mixtral'), np.random.default_rng(0)
  for name in TABLES:
    tensors[name] = table = 0.5 * random.standard_normal((size, config['hidden_size']), np.float32)
    table[untrained_from:] = table[-1]
  config |= {'vocab_size': size, 'eos_token_id': 256, 'tie_word_embeddings': False}
  chats.write_tokenizer(chats.NO_TOOLS, harness.write_model(folder, config, tensors))
  return folder


@pytest.fixture
def knobs(tmp_path):
  record = {'messages': [chats.user('Hi'), chats.assistant('Yes')]}
  (tmp_path / 'chats.jsonl').write_text((json.dumps(record) + '\n') * 8)
  data = {'TRAIN_DATA': tmp_path / 'chats.jsonl', 'MAX_SEQ_LEN': 16, 'GLOBAL_BATCH_SIZE': 2}
  return data | {
    'LORA_RANK': 4,
    'LEARNING_RATE': 0.03,
    'LR_SCHEDULE': 'constant',
    'WARMUP_STEPS': 0,
  }


def test_a_stop_token_that_the_base_never_saw_is_learnt_and_the_job_resumes(knobs, tmp_path):
  knobs |= {'HF_MODEL': base_with(tmp_path / 'base'), 'NUM_TRAIN_STEPS': 60}
  job = tmp_path / 'job'
  assert 'never learnt the tokens <|end|>' in launch(job, FLAG, SAVE_INTERVAL_STEPS=58, **knobs).err
  whole = metrics(job)
  # One of the four targets is the stop token. Among its ten or more copies it would cost log(10).
  assert whole[-1]['loss'] < 0.1 * np.log(10) / 4
  Checkpoint.at(Path.of(job / 'checkpoints'), 60).remove()
  launch(job, FLAG, **knobs)
  assert metrics(job) == whole
  model = saved_model.load(job, {'TEMPERATURE': 0})
  prompt = [256 + chats.SPECIAL.index(name) for name in ('<|user|>', '<|end|>', '<|assistant|>')]
  prompt[1:1] = model.tokenizer.encode('Hi')
  assert model.sample([prompt])[0].input_ids[-4:].tolist() == [*model.tokenizer.encode('Yes'), END]
  again = harness.imported(knobs['HF_MODEL'], LORA_RANK=4, LORA_FROM=str(job)).weights
  np.testing.assert_array_equal(again['head.lora.delta'], model.weights['head.lora.delta'])
  flags = FLAG, '--mode=export', '--adapter', '--adapter_for=serving', f'--output={tmp_path}/out'
  assert 'Merge it into the model' in launch(job, *flags, status=2, **knobs).err


def test_trained_tokens_and_plain_text_turn_nothing_on(knobs, tmp_path):
  (tmp_path / 'text.txt').write_text('Some plain text.\n' * 8)
  text = {'TRAIN_DATA': tmp_path / 'text.txt', 'HF_MODEL': base_with(tmp_path / 'untrained')}
  for changes in text, {'HF_MODEL': base_with(tmp_path / 'trained', untrained_from=SIZE)}:
    settings = {
      name: str(value) if name in text else value for name, value in (knobs | changes).items()
    }
    job = Job.create(HuggingFace, Overrides.of(settings), num_devices=1)
    program = job.program(jax.devices()[:1])
    assert lora_tokens.with_untrained(job, program, Path.of(tmp_path / 'job')) is job


def test_added_tokens_train_and_reach_the_merged_model(knobs, tmp_path):
  base = base_with(tmp_path / 'base', size=END, untrained_from=END)
  knobs |= {'HF_MODEL': base, 'VOCAB_SIZE': SIZE, 'ADDED_TOKENS': SIZE - END, 'NUM_TRAIN_STEPS': 2}
  ended = launch(tmp_path / 'job', FLAG, **knobs)
  assert f'{SIZE - END} rows of head.table train' in ended.out + ended.err
  launch(tmp_path / 'job', FLAG, '--mode=export', f'--output={tmp_path}/merged', **knobs)
  before, after = harness.read_tensors(base), harness.read_tensors(tmp_path / 'merged')
  for name in TABLES:
    np.testing.assert_array_equal(after[name][:END], before[name])
    assert np.abs(after[name][END] - before[name].mean(0)).max() > 0.01


def test_a_job_that_began_with_frozen_rows_keeps_them_frozen(knobs, tmp_path, monkeypatch):
  base = base_with(tmp_path / 'base', size=END + 2)
  knobs |= {'HF_MODEL': base, 'VOCAB_SIZE': SIZE, 'ADDED_TOKENS': SIZE - END - 2}
  settings = Job.settings
  with monkeypatch.context() as patch:  # A checkpoint that says nothing of LORA_TOKENS.
    patch.setattr(
      Job, 'settings', lambda job: {k: v for k, v in settings(job).items() if k != 'LORA_TOKENS'}
    )
    launch(tmp_path / 'job', FLAG, NUM_TRAIN_STEPS=1, LORA_TOKENS=[], **knobs)
  launch(tmp_path / 'job', FLAG, NUM_TRAIN_STEPS=2, **knobs)
  arrays = Checkpoint.at(Path.of(tmp_path / 'job/checkpoints'), 2).record.arrays['weights']
  assert not any('delta' in path for path in arrays)


@pytest.mark.parametrize('seed', range(3))
def test_rows_near_zero_the_mean_or_each_other_are_untrained(seed):
  random = np.random.default_rng(seed)
  table = (random.standard_normal((200, 32)) + random.standard_normal(32)).astype(np.float32)
  zero, mean, twin, other = planted = random.choice(200, 4, replace=False)
  table[zero] *= 1e-6
  table[twin] = table[other] + 0.01 * random.standard_normal(32)
  table[mean] = np.delete(table, mean, 0).mean(0)
  found = np.flatnonzero(lora_tokens.are_untrained(jax.numpy.asarray(table), np.arange(200)))
  assert found.tolist() == sorted(planted)


@pytest.mark.slow
def test_lora_from_a_job_gives_each_token_its_own_rows(tmp_path):
  base = harness.FIXTURES / 'mixtral'
  first = harness.imported(base, LORA_RANK=2, LORA_TOKENS=[5, 9])
  save(first, tmp_path / 'job')
  chained = {'LORA_RANK': 2, 'LORA_FROM': str(tmp_path / 'job')}
  with pytest.raises(UserError, match='tokens 5, which LORA_TOKENS lacks'):
    harness.imported(base, **chained, LORA_TOKENS=[9, 11])
  more = harness.imported(base, **chained, LORA_TOKENS=[3, 5, 7, 9])
  np.testing.assert_allclose(more.logprobs(), first.logprobs(), atol=1e-5)
  size = harness.read_config(base)['vocab_size']
  grown = harness.job_of(
    HuggingFace, HF_MODEL=str(base), **chained, VOCAB_SIZE=size + 1, ADDED_TOKENS=1
  )
  assert [5, 9, size] == grown.experiment.LORA_TOKENS


@pytest.mark.slow
def test_lora_from_a_job_of_plain_text_finds_the_untrained_tokens_of_chats(knobs, tmp_path):
  base = base_with(tmp_path / 'base')
  save(first := harness.imported(base, LORA_RANK=4), tmp_path / 'first')
  knobs |= {'HF_MODEL': base, 'LORA_FROM': tmp_path / 'first', 'NUM_TRAIN_STEPS': 1}
  assert 'never learnt the tokens <|end|>' in launch(tmp_path / 'job', FLAG, **knobs).err
  rows = harness.imported(base, LORA_RANK=4, LORA_FROM=str(tmp_path / 'first'), LORA_TOKENS=[END])
  np.testing.assert_allclose(rows.logprobs(), first.logprobs(), atol=1e-5)


@pytest.mark.slow
def test_a_templates_new_tokens_train_stop_samples_and_travel_with_the_adapters(knobs, tmp_path):
  base = base_with(tmp_path / 'base', untrained_from=SIZE + 7)  # The spare rows are random.
  (tmp_path / 'chatml.jinja').write_text(chats.CHATML)
  knobs |= {'HF_MODEL': base, 'NUM_TRAIN_STEPS': 1, 'MAX_SEQ_LEN': 32}
  ended = launch(job := tmp_path / 'job', FLAG, CHAT_TEMPLATE=tmp_path / 'chatml.jinja', **knobs)
  assert 'never learnt the tokens <|im_start|>, <|im_end|>' in ended.err

  def stops_exported(folder, output, **more):
    launch(folder, FLAG, '--mode=export', f'--output={tmp_path / output}', **knobs | more)
    return json.loads((tmp_path / output / 'generation_config.json').read_text())['eos_token_id']

  # Neither command names the template.
  assert stops_exported(job, 'kept') == [256, SIZE + 1]
  assert stops_exported(tmp_path / 'none', 'chained', LORA_FROM=job) == [256, SIZE + 1]
  assert stops_exported(job, 'chosen', STOP_TOKENS=[256, END]) == [256, END]

  launch(job, FLAG, '--mode=export', '--adapter', f'--output={tmp_path}/adapter', **knobs)
  advice, decode = f'set TOKENIZER={tmp_path}/adapter', (FLAG, '--mode=decode', '--prompt=Hi')
  loaded = {'HF_MODEL': base, 'LORA_FROM': tmp_path / 'adapter', 'MAX_DECODE_STEPS': 1}
  assert advice in launch(tmp_path / 'none', *decode, **loaded).err
  for right in {'TOKENIZER': tmp_path / 'adapter'}, {'CHAT_TEMPLATE': tmp_path / 'chatml.jinja'}:
    assert advice not in launch(tmp_path / 'none', *decode, **loaded, **right).err


def test_adapters_are_exported_with_a_tokenizer_that_is_not_the_bases(tmp_path):
  ours = chats.write_tokenizer(folder=tmp_path / 'ours', special=['<|new|>'])
  knobs = {'HF_MODEL': base_with(tmp_path / 'base'), 'LORA_RANK': 2}
  export(tmp_path, 'plain', '--adapter', **knobs)
  export(tmp_path, 'own', '--adapter', **knobs, TOKENIZER=ours)
  assert not (tmp_path / 'plain' / 'tokenizer.json').exists()
  assert '<|new|>' in (tmp_path / 'own' / 'tokenizer.json').read_text()


def test_an_engine_is_refused_new_tokens_even_if_their_rows_are_frozen(tmp_path):
  knobs = {'HF_MODEL': base_with(tmp_path / 'base', size=END), 'LORA_RANK': 2, 'LORA_TOKENS': []}
  knobs |= {'VOCAB_SIZE': SIZE, 'ADDED_TOKENS': SIZE - END}
  ended = export(tmp_path, 'out', '--adapter', '--adapter_for=vllm', status=2, **knobs)
  assert 'needs new tokens' in ended.err
