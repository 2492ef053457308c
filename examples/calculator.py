"""A tiny model learns by GRPO to call a calculator.

A short fine-tune teaches the format of a call, from chats in which only a quarter of the replies
make one. The model cannot multiply, so a reward for right answers then teaches it always to call.

  python examples/calculator.py  # Writes a tokenizer and the data to the current folder.
  paxml-moe --exp=examples/calculator.py:Imitate --job_log_dir=imitated
  paxml-moe --exp=examples/calculator.py:Reinforce --job_log_dir=reinforced
"""

import json
import pathlib
import random
from typing import Any

import tokenizers

from paxml_moe.experiments.moe import MoeTransformer

CHAT_TEMPLATE = """\
{%- for tool in tools or [] %}{{ tool.function.name }}{% endfor %}
{%- for message in messages %}<{{ message.role }}>{{ message.content }}
  {%- for call in message.tool_calls or [] %}<call>{{ call.function.name }}
    {{- call.function.arguments.values() | join('*') }}
  {%- endfor %}<end>
{%- endfor %}
{%- if add_generation_prompt %}<assistant>{% endif %}"""
CALL = {'type': 'function', 'function': {'name': '{name}', 'arguments': {'product': '{content}'}}}
RESPONSE_TEMPLATE = {
  'start_anchor': '<assistant>',
  'fields': {
    'content': {'close': '<end>'},
    'tool_calls': {
      'open_pattern': '<call>(?P<name>[a-z]+)',
      'close': '<end>',
      'repeats': True,
      'transform': CALL,
    },
  },
}


def multiply(product: str) -> int:
  """Multiplies two whole numbers.

  Args:
    product: The factors, as in 12*34.
  """
  first, second = product.split('*')
  return int(first) * int(second)


def is_right(completions: list[list[dict[str, Any]]], answer: list[str]) -> list[float]:
  return [
    float(messages[-1]['role'] == 'assistant' and messages[-1]['content'] == right)
    for messages, right in zip(completions, answer, strict=True)
  ]


class Imitate(MoeTransformer):
  NUM_LAYERS = 2
  MODEL_DIMS = 48
  NUM_HEADS = 4
  NUM_EXPERTS = 4
  EXPERT_DIMS = 32
  VOCAB_SIZE = 24
  FPROP_DTYPE = 'float32'
  TOKENIZER = 'tokenizer'
  TRAIN_DATA = 'chats.jsonl'
  EVAL_DATA = None
  MAX_SEQ_LEN = 32
  GLOBAL_BATCH_SIZE = 32
  NUM_TRAIN_STEPS = 600
  WARMUP_STEPS = 20
  LEARNING_RATE = 5e-3


class Reinforce(Imitate):
  OBJECTIVE = 'grpo'
  INIT_FROM = 'imitated'
  TRAIN_DATA = 'problems.jsonl'
  EVAL_DATA = 'held_out.jsonl'
  REWARD = is_right
  TOOLS = [multiply]
  MAX_DECODE_STEPS = 22
  TEMPERATURE = 1.0
  NUM_TRAIN_STEPS = 30
  WARMUP_STEPS = 0
  LR_SCHEDULE = 'constant'
  LEARNING_RATE = 1e-3


def write_tokenizer() -> None:
  tokenizer = tokenizers.Tokenizer(
    tokenizers.models.BPE({character: at for at, character in enumerate('0123456789*')}, [])
  )
  tokenizer.decoder = tokenizers.decoders.Fuse()
  tokenizer.add_tokens(['multiply'])
  tokenizer.add_special_tokens(['<user>', '<assistant>', '<tool>', '<call>', '<end>'])
  (folder := pathlib.Path('tokenizer')).mkdir(exist_ok=True)
  tokenizer.save(str(folder / 'tokenizer.json'))
  templates = {'chat_template': CHAT_TEMPLATE, 'response_template': RESPONSE_TEMPLATE}
  (folder / 'tokenizer_config.json').write_text(json.dumps({'eos_token': '<end>', **templates}))


def write_data() -> None:
  products = [f'{first}*{second}' for first in range(10, 100) for second in range(10, 100)]
  random.Random(0).shuffle(products)
  problems = [{'prompt': product, 'answer': str(multiply(product))} for product in products]
  chats = []
  for at, problem in enumerate(problems[64:]):
    call = {'function': {'name': 'multiply', 'arguments': {'product': problem['prompt']}}}
    use = [
      {'role': 'assistant', 'content': '', 'tool_calls': [call]},
      {'role': 'tool', 'content': problem['answer']},
    ]
    messages = [{'role': 'user', 'content': problem['prompt']}, *(use if at % 4 == 0 else [])]
    messages.append({'role': 'assistant', 'content': problem['answer']})
    chats.append({'messages': messages, 'tools': [{'function': {'name': 'multiply'}}]})
  files = {'chats': chats, 'problems': problems[64:], 'held_out': problems[:64]}
  for name, records in files.items():
    pathlib.Path(f'{name}.jsonl').write_text(''.join(json.dumps(row) + '\n' for row in records))


if __name__ == '__main__':
  write_tokenizer()
  write_data()
