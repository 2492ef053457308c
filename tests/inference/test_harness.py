"""`--mode=eval --tasks`, against the harness's own back end for transformers."""

import importlib.util
import json
import types

import numpy as np
import pytest

from paxml_moe.data import tokenizers
from paxml_moe.training.step.objective import context_of
from tests import tiny
from tests.data import chats
from tests.experiments import harness
from tests.inference.scripted import script
from tests.jobs.harness import launch, write_examples

_TASKS = {
  'choosing': {
    'output_type': 'multiple_choice',
    'doc_to_choice': 'choices',
    'doc_to_target': 'label',
  },
  'guessing': {'output_type': 'loglikelihood', 'doc_to_target': '{{choices[0][0]}}'},
  'reading': {'output_type': 'loglikelihood_rolling', 'doc_to_target': '{{question * 5}}'},
  'writing': {
    'output_type': 'generate_until',
    'doc_to_target': '{{choices[0]}}',
    'generation_kwargs': {'until': ['e'], 'max_tokens': 6, 'do_sample': False},
  },
}


def test_the_likeliest_id_is_found_across_slices_and_devices():
  settings = {'VOCAB_SIZE': 600, 'task.model.head_tpl.max_logits': 1}
  program = tiny.program_of(ICI_MESH_SHAPE={'tensor': 2, 'fsdp': 2}, **settings)

  def read(weights, batch):
    readout = program.model(weights, context_of(batch)).readout
    return readout.likeliest(), readout.hidden, readout.table.value

  batch = program.put_batch(tiny.first_batch(), program.batch_size)
  ids, hidden, table = map(np.asarray, program.jit(read)(program.initial_weights(), batch))
  np.testing.assert_array_equal(ids, (hidden @ table.T).argmax(-1))


def test_without_the_extra_one_line_says_what_to_install(tmp_path, monkeypatch):
  find = importlib.util.find_spec
  monkeypatch.setattr(
    importlib.util, 'find_spec', lambda name: name != 'lm_eval' and find(name) or None
  )
  assert "'.[eval]'" in launch(tmp_path, '--mode=eval', '--tasks=piqa', status=2).err
  assert '--limit is for --tasks' in launch(tmp_path, '--mode=eval', '--limit=3', status=2).err


def test_answers_follow_the_reasoning_and_end_at_a_stop_string(tmp_path, monkeypatch):
  pytest.importorskip('lm_eval')
  from paxml_moe.inference.harness import HarnessModel

  plain = tokenizers.load(chats.write_tokenizer(chats.PLAIN + '{# <think> #}', tmp_path))
  model = HarnessModel(tiny.program_of(VOCAB_SIZE=263, MAX_SEQ_LEN=128), dict, plain)
  asked = model.apply_chat_template([chats.user('a')])
  assert model.apply_chat_template([chats.user('a'), chats.assistant('b')], False) == asked + 'b'
  assert asked == '<|user|>a<|end|><|assistant|>' and len(model.tok_encode(asked)) == 4
  cases = {  # For each prompt: what the model would write, the answer, and what is never sampled.
    asked: ('<think>\n\n5\n\n</think>\n\n4\n\nmore', '4', 'ore'),
    'b<think>': ('5\n\n6</think>4<|end|>', '4', ''),
    'c': ('<think>cut off', '', ''),
    'def f():': ('  pass\n\nmore', '  pass', 'more'),
  }
  samples = script(
    monkeypatch, lambda request: model.tok_encode(cases[plain.spell(request.ids)][0])
  )
  options = {'until': ['\n\n', '<|tool|>'], 'max_gen_toks': 64}
  answers = model.generate_until([types.SimpleNamespace(args=(text, options)) for text in cases])
  for answer, sample, (whole, expected, rest) in zip(answers, samples, cases.values(), strict=True):
    assert answer == expected and plain.spell(sample.new_ids) + rest == whole
  assert model.tok_encode('<|tool|>')[0] in model.generation_settings(options)[0].stop_tokens


@pytest.mark.slow
@pytest.mark.parametrize('is_chat', [False, True])
def test_every_kind_of_request_gets_what_transformers_gives(oracle, tmp_path, monkeypatch, is_chat):
  import lm_eval.tasks
  from lm_eval.models.huggingface import HFLM

  from paxml_moe.inference.harness import HarnessModel

  words = ['red', 'a green one', 'blue', 'né', 'so']
  items = [
    {'question': f'Is it {word}? ' * (1 + n), 'choices': words[n:] + words[:n], 'label': n}
    for n, word in enumerate(words)
  ]
  write_examples(tmp_path / 'items.jsonl', items)
  data = {'dataset_path': 'json', 'dataset_kwargs': {'data_files': f'{tmp_path}/items.jsonl'}}
  for name, task in _TASKS.items():
    text = {'doc_to_text': '' if name == 'reading' else 'question', 'test_split': 'train'}
    (tmp_path / f'{name}.yaml').write_text(json.dumps({'task': name, **data, **text, **task}))
  knobs = {'VOCAB_SIZE': 259}
  if is_chat:
    knobs = {'VOCAB_SIZE': 263, 'TOKENIZER': chats.write_tokenizer(folder=tmp_path / 'chat')}
  run = harness.Run('Mixtral8x7B', mini=True, ICI_MESH_SHAPE={}, **knobs)
  run.export(tmp_path / 'model')

  answers = {HFLM: [], HarnessModel: []}
  for back_end, found in answers.items():
    for method in ('loglikelihood', 'loglikelihood_rolling', 'generate_until'):

      def noting(self, requests, call=getattr(back_end, method), found=found):  # noqa: B008
        found.append(call(self, requests))
        return found[-1]

      monkeypatch.setattr(back_end, method, noting)
  tasks = lm_eval.tasks.TaskManager(include_path=str(tmp_path), include_defaults=False)
  tokenizer = oracle.transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path / 'model')
  theirs = HFLM(oracle.load(tmp_path / 'model'), tokenizer=tokenizer, max_length=32)
  expected = lm_eval.simple_evaluate(
    theirs, tasks=list(_TASKS), task_manager=tasks, apply_chat_template=is_chat
  )['results']
  flags = ['--exp=HuggingFace', '--mode=eval', f'--tasks={",".join(_TASKS)}']
  flags += [f'--task_dir={tmp_path}', f'--json={tmp_path}/result.json']
  flags += ['--apply_chat_template'] * is_chat
  ended = launch(tmp_path / 'job', *flags, HF_MODEL=tmp_path / 'model', MAX_SEQ_LEN=32)
  assert 'truncated on the left' in ended.err

  for got, wanted in zip(answers[HarnessModel], answers[HFLM], strict=True):
    if isinstance(wanted[0], str):
      assert got == wanted and any(got)
    else:
      np.testing.assert_allclose(got, wanted, rtol=1e-5)
  results = json.loads((tmp_path / 'result.json').read_text())['tasks']
  assert results['choosing']['acc_norm,none'] == expected['choosing']['acc_norm,none']


@pytest.mark.slow
def test_a_task_that_cannot_run_is_refused_before_the_weights_are_loaded(tmp_path, monkeypatch):
  write_examples(tmp_path / 'items.jsonl', [{'question': 'Is it?', 'choices': ['so']}])
  data = {'dataset_path': 'json', 'dataset_kwargs': {'data_files': f'{tmp_path}/items.jsonl'}}
  usual = _TASKS['writing'] | data | {'doc_to_text': 'question', 'test_split': 'train'}
  tasks = {
    'long': ({'generation_kwargs': {'max_gen_toks': 1024}}, '--fdl.MAX_SEQ_LEN=3072'),
    'beams': ({'generation_kwargs': {'max_gen_toks': 2, 'num_beams': 4}}, 'num_beams=4'),
    'coding': ({'unsafe_code': True}, 'HF_ALLOW_CODE_EVAL=1'),
  }
  for name, (changes, _) in tasks.items():
    (tmp_path / f'{name}.yaml').write_text(json.dumps({'task': name, **usual, **changes}))
  (tmp_path / 'all.yaml').write_text(json.dumps({'group': 'all', 'task': ['coding']}))

  def evaluate(name, status):
    flags = ['--mode=eval', f'--tasks={name}', f'--task_dir={tmp_path}']
    return launch(tmp_path / 'job', *flags, status=status, VOCAB_SIZE=259, TOKENIZER='bytes')

  monkeypatch.delenv('HF_ALLOW_CODE_EVAL', raising=False)
  for name, (_, advice) in (tasks | {'all': tasks['coding']}).items():
    ended = evaluate(name, 2)
    assert advice in ended.err.splitlines()[-1] and 'initial weights' not in ended.out
  monkeypatch.setenv('HF_ALLOW_CODE_EVAL', '1')
  assert 'initial weights' in evaluate('coding', 0).out
