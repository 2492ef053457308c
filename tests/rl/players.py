"""A language of a few tokens, in which an untrained model often calls a tool, and its rewards."""

import json
import pathlib

import jax
import tokenizers as library

from tests.data import harness

A, B, AB, IMAGE, USER, ASSISTANT, TOOL, CALL, END = range(9)
HOSTILE = '<img src=x>'
_TEMPLATE = (
  '{% for m in messages %}<{{ m.role }}>{{ m.content }}'
  '{% for call in m.tool_calls or [] %}<call>{{ call.function.name }}{% endfor %}<end>{% endfor %}'
  '{% if add_generation_prompt %}<assistant>{% endif %}'
)
_ECHO = {'function': {'name': 'echo', 'arguments': {'text': '{content}'}}}
_FIELDS = {
  'content': {'close': '<end>'},
  'tool_calls': {'open': '<call>', 'close': '<end>', 'repeats': True, 'transform': _ECHO},
}
KNOBS = {
  'OBJECTIVE': 'grpo',
  'REWARD': f'[{__file__}:recorded,{__file__}:judge]',
  'REWARD_WEIGHTS': [1, 0.5],
  'TOOLS': f'{__file__}:echo',
  'MASK_TRUNCATED': True,
  'TOKENIZER': 'tokenizer',
  'TRAIN_DATA': 'prompts.jsonl',
  'EVAL_DATA': None,
  'VOCAB_SIZE': 16,
  'NUM_LAYERS': 1,
  'GLOBAL_BATCH_SIZE': 64,
  'GROUP_SIZE': 32,
  'MAX_SEQ_LEN': 40,
  'MAX_DECODE_STEPS': 30,
  'TEMPERATURE': 0.9,
}


def write_files(template=_TEMPLATE, fields=_FIELDS):
  """Tokenizing 'ab' gives one token, where the model may sample two."""
  tokenizer = library.Tokenizer(library.models.BPE({'a': A, 'b': B, 'ab': AB}, [('a', 'b')]))
  tokenizer.decoder = library.decoders.Fuse()
  tokenizer.add_tokens([HOSTILE])
  tokenizer.add_special_tokens(['<user>', '<assistant>', '<tool>', '<call>', '<end>'])
  harness.write('tokenizer/tokenizer.json', tokenizer.to_str())
  config = {'eos_token': '<end>', 'chat_template': template}
  config['response_template'] = {'start_anchor': '<assistant>', 'fields': fields}
  harness.write('tokenizer/tokenizer_config.json', json.dumps(config))
  records = [{'prompt': text, 'Answer': text.upper()} for text in ('a', 'b', 'ba')]
  harness.write('prompts.jsonl', harness.jsonl(records))


def echo(text: str) -> str:
  """Repeats a text.

  Args:
    text: Any but one that starts with b.
  """
  assert jax.process_index() == 0
  if text.startswith('b'):
    raise ValueError('no b')
  return 'ab'


def recorded(completions, completion_ids, Answer, trainer_state):
  assert jax.process_index() == 0
  seen = {'completions': completions, 'ids': completion_ids, 'answers': Answer}
  pathlib.Path(f'seen_{trainer_state.global_step}.json').write_text(json.dumps(seen))
  return [None if at % 4 == 3 else float(ids[0] % 3) for at, ids in enumerate(completion_ids)]


async def judge(completions, **_):
  return [None if at % 8 == 3 else float(len(chat)) for at, chat in enumerate(completions)]
