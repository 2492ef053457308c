"""A tokenizer with one token for each byte, small chat templates, and messages to give them."""

import json
import pathlib

import tokenizers as library

from tests.data import harness

SPECIAL = ['<|eos|>', '<|end|>', '<|user|>', '<|assistant|>', '<|tool|>', '<|done|>', '<|system|>']
PROMPT = '{% if add_generation_prompt %}<|assistant|>{% endif %}'
CALLS = '{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}'
TURNS = '{%% for m in messages %%}<|{{ m.role }}|>%s{%% endfor %%}'
NO_TOOLS = TURNS % '{{ m.content }}<|end|>' + PROMPT
PLAIN = (
  '{% for tool in tools or [] %}[{{ tool | tojson }}]{% endfor %}'
  + TURNS % ('{{ m.content }}' + CALLS + '<|end|>')
  + PROMPT
)


def write_tokenizer(template=PLAIN, folder='chat', special=(), **settings):
  alphabet = sorted(library.pre_tokenizers.ByteLevel.alphabet())
  tokenizer = library.Tokenizer(library.models.BPE({c: i for i, c in enumerate(alphabet)}, []))
  tokenizer.pre_tokenizer = library.pre_tokenizers.ByteLevel(add_prefix_space=False)
  tokenizer.decoder = library.decoders.ByteLevel()
  tokenizer.add_special_tokens([*SPECIAL, *special])
  config = {'tokenizer_class': 'PreTrainedTokenizerFast', 'eos_token': '<|eos|>'}
  harness.write(pathlib.Path(folder, 'tokenizer.json'), tokenizer.to_str())
  config |= {'chat_template': template, **settings}
  harness.write(pathlib.Path(folder, 'tokenizer_config.json'), json.dumps(config))
  return str(folder)


def user(content):
  return {'role': 'user', 'content': content}


def assistant(content, **fields):
  return {'role': 'assistant', 'content': content, **fields}


def call(name, arguments, number=1):
  function = {'name': name, 'arguments': arguments}
  return {'id': f'call{number:05d}', 'type': 'function', 'function': function}


def result(content, name='f', number=1):
  return {'role': 'tool', 'content': content, 'name': name, 'tool_call_id': f'call{number:05d}'}


def learnt(records, template=PLAIN, name='a.jsonl', **fields):
  """Each record as the model sees it, with the loss marked."""
  tokenizer = fields.pop('tokenizer', None) or write_tokenizer(template)
  path = harness.write(name, harness.jsonl(records))
  batches = harness.evaluate(path, tokenizer=tokenizer, **{'seq_len': 400} | fields)
  return harness.marked(batches, tokenizer)
