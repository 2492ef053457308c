"""A tokenizer with one token for each byte, small chat templates, and messages to give them."""

import importlib.util
import json
import pathlib

import tokenizers as library

from paxml_moe.data import batch
from paxml_moe.data.prompts import PromptInput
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
CHATML = (
  '{{ bos_token }}{% for m in messages %}'
  "{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}{% endfor %}"
  "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
_TRL = importlib.util.find_spec('trl')
PUBLISHED = sorted(pathlib.Path(_TRL.origin).parent.glob('chat_templates/*.jinja')) if _TRL else []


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


def answers(records, **fields):
  """Each answer of each preference record as DPO sees it, with the loss marked."""
  tokenizer = fields.pop('tokenizer', None) or write_tokenizer()
  path = harness.write('pairs.jsonl', harness.jsonl(records))
  data = harness.packed(path, is_training=False, tokenizer=tokenizer, **{'seq_len': 400} | fields)
  segments = harness.marked(data.open(batch.ModelLimits(1000, pairs=True)), tokenizer)
  # The first segment's last target is the first token of the second, and has no loss.
  return [text if n % 2 else text[: text.rindex('⟧') + 1] for n, text in enumerate(segments)]


def prompts(records, template=PLAIN, **fields):
  """Each record as GRPO sees it: the text to continue, and the Prompt for the reward."""
  tokenizer = fields.pop('tokenizer', None) or write_tokenizer(template)
  path = harness.write('prompts.jsonl', harness.jsonl(records))
  data = PromptInput(data=path, tokenizer=tokenizer, batch_size=8, **{'seq_len': 500} | fields)
  spell = data.load_tokenizer().spell
  return [(spell(one.example.input_ids), one) for one in data.prompts(harness.LIMITS)]
