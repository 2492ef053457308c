"""A model that was pretrained on bytes learns chats, and transformers gives its replies too."""

import io
import json
import os
import pathlib
import sys

import pytest
import transformers

from paxml_moe import saved_model
from paxml_moe.launcher import main
from tests.data.chats import CHATML, assistant, user
from tests.jobs import harness

REPLIES = {'a?': 'yes', 'b?': 'né'}
EXPERIMENT = f'--exp={harness.HERE / "tiny.py"}:Exportable'
KNOBS = {'MODEL_DIMS': 32, 'MAX_SEQ_LEN': 40, 'EVAL_DATA': None, 'SAVE_INTERVAL_STEPS': 100}
CHATS = KNOBS | {'TRAIN_DATA': 'chats.jsonl', 'CHAT_TEMPLATE': 'chatml.jinja'}


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
  monkeypatch.chdir(tmp_path)
  harness.write_examples('train.jsonl', [{'text': 'a b yes né'}] * 8)
  chats = [{'messages': [user(asked), assistant(reply)]} for asked, reply in REPLIES.items()]
  harness.write_examples('chats.jsonl', chats * 4)
  pathlib.Path('chatml.jinja').write_text(CHATML)


@pytest.mark.slow
def test_from_pretraining_to_transformers(monkeypatch, capsys):
  harness.launch('base', EXPERIMENT, **KNOBS, VOCAB_SIZE=260, NUM_TRAIN_STEPS=2)
  tuning = CHATS | {'INIT_FROM': 'base', 'NUM_TRAIN_STEPS': 150, 'LEARNING_RATE': 0.01}
  refusal = harness.launch('chat', EXPERIMENT, status=2, **tuning, VOCAB_SIZE=260).err
  assert 'VOCAB_SIZE=261' in refusal and 'ADDED_TOKENS=1' in refusal
  harness.launch('chat', EXPERIMENT, **tuning, VOCAB_SIZE=261, ADDED_TOKENS=1)
  os.remove('chatml.jinja')

  assert main.main(['--job_log_dir=chat', '--mode=export', '--output=out']) == 0
  model = transformers.AutoModelForCausalLM.from_pretrained('out')
  tokenizer = transformers.AutoTokenizer.from_pretrained('out')
  loaded = saved_model.load('chat', {'TEMPERATURE': 0, 'MAX_DECODE_STEPS': 8})
  for asked, reply in REPLIES.items():
    options = {'add_generation_prompt': True, 'return_tensors': 'pt'}
    prompt = tokenizer.apply_chat_template([user(asked)], **options)
    (theirs,) = model.generate(**prompt, max_new_tokens=8, do_sample=False).tolist()
    assert tokenizer.decode(theirs).endswith(f'assistant\n{reply}<|im_end|>')
    assert loaded.sample([[user(asked)]])[0].input_ids.tolist() == theirs

  monkeypatch.setattr(sys, 'stdin', io.StringIO('b?\n'))
  flags = ['--job_log_dir=chat', '--mode=chat', '--fdl.TEMPERATURE=0', '--json=said.json']
  assert main.main(flags) == 0 and 'cut off' not in capsys.readouterr().err
  assert json.loads(pathlib.Path('said.json').read_text())['messages'][1] == assistant('né')


@pytest.mark.slow
def test_a_job_resumes_with_its_own_template_until_a_new_phase():
  harness.launch('whole', **CHATS, NUM_TRAIN_STEPS=6)
  harness.launch('job', **CHATS, NUM_TRAIN_STEPS=2)
  os.rename('chatml.jinja', 'moved.jinja')
  harness.launch('job', **CHATS, NUM_TRAIN_STEPS=4)
  pathlib.Path('chatml.jinja').write_text('<|new|>' + CHATML)
  ended = harness.launch('job', **CHATS, NUM_TRAIN_STEPS=6)
  assert 'the job keeps its own' in ended.out + ended.err
  assert harness.metrics('job') == harness.metrics('whole')

  pathlib.Path('other.jinja').write_text('<|other|>' + CHATML)
  other = CHATS | {'CHAT_TEMPLATE': 'other.jinja', 'NUM_TRAIN_STEPS': 7}
  assert 'other data' in harness.launch('job', status=2, **other).err
  harness.launch('job', '--new_phase', **CHATS, NUM_TRAIN_STEPS=7)
  assert saved_model.load('job').tokenizer.new_tokens == ['<|im_start|>', '<|im_end|>', '<|new|>']


@pytest.mark.slow
def test_a_new_run_takes_over_the_template_and_the_ids_that_its_weights_have_learnt():
  harness.launch('first', **CHATS, NUM_TRAIN_STEPS=1)
  os.remove('chatml.jinja')
  learnt = saved_model.load('first').tokenizer
  later = KNOBS | {'TRAIN_DATA': 'chats.jsonl', 'INIT_FROM': 'first', 'NUM_TRAIN_STEPS': 1}
  assert 'never learnt' not in harness.launch('same', **later, LORA_RANK=2).err
  assert saved_model.load('same').tokenizer.fingerprint == learnt.fingerprint

  pathlib.Path('other.jinja').write_text('<|other|>' + CHATML)
  ended = harness.launch(
    'other', **later, LORA_RANK=2, LORA_FROM='same', CHAT_TEMPLATE='other.jinja'
  )
  assert 'never learnt the tokens <|other|>.' in ended.err
  assert saved_model.load('other').tokenizer.new_tokens == [*learnt.new_tokens, '<|other|>']

  phase = later | {'LORA_RANK': 2, 'CHAT_TEMPLATE': 'other.jinja', 'NUM_TRAIN_STEPS': 2}
  assert 'new tokens <|other|> are frozen' in harness.launch('same', '--new_phase', **phase).err
