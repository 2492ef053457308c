"""Every chat template in an installed trl, against transformers."""

import copy
import json
import random
import re

import pytest

from paxml_moe import errors
from paxml_moe.data import batch
from tests.data import chats, harness
from tests.data.chats import assistant, call, result, user

pytestmark = pytest.mark.slow

TEMPLATES = chats.PUBLISHED
SPELLINGS = re.compile(
  r"<[|｜][^<>\s'{]*>|<\w+\|>|</?(?:\w+_of_\w+|assistant|user|tool_call)>|\[/?[A-Z_]{4,}\]"
)
# What each model's generation stops on, in any of its turns. The rest are ChatML.
STOPS = {
  'cohere': ['<|END_OF_TURN_TOKEN|>'],
  'deepseek(_r1|v3_v3)': [
    '<｜end▁of▁sentence｜>',
    '<｜tool▁call▁end｜>',
  ],  # Never ends a lone call.
  'deepseek': ['<｜end▁of▁sentence｜>'],
  'gemma4|diffusion': ['<turn|>', '<|tool_response>'],
  'gemma': ['<end_of_turn>'],
  'glm': ['<|user|>', '<|observation|>'],
  'gptoss': ['<|return|>', '<|call|>', '<|end|>'],
  'idefics|smolvlm': ['<end_of_utterance>'],
  'inkling': ['<|content_model_end_sampling|>'],
  'laguna': ['</assistant>'],
  'llama3': ['<|eot_id|>'],
  'llava|mistral': ['<|eos|>', '</s>'],
  'muse': ['<|eot|>'],
  'phi3|phi4_mini': ['<|end|>'],
  '': ['<|im_end|>', '<|eos|>', '<|endoftext|>'],
}
PARAMETERS = {'type': 'object', 'properties': {'k': {'type': 'string', 'description': 'A key.'}}}
TOOLS = [
  {'type': 'function', 'function': {'name': name, 'description': 'Do.', 'parameters': PARAMETERS}}
  for name in ('fetch', 'store')
]
# The assistant's words, and no others, begin with OWN. Everybody else's begin with FOREIGN.
SYSTEM = {'role': 'system', 'content': 'FOREIGN0'}
PLAIN = [user('FOREIGN1'), assistant('OWN1')]
CHATS = [
  PLAIN,
  [SYSTEM, *PLAIN, user('FOREIGN2 é'), assistant('OWN2 "ü"\n\nOWN3')],
  [
    *(user('FOREIGN1'), assistant('OWN1', reasoning_content='OWN2')),
    *(user('FOREIGN2'), assistant('OWN3', reasoning_content='OWN4')),
  ],
  [user('FOREIGN1'), assistant('<think>\nOWN1\n</think>\n\nOWN2')] * 2,
  [user('FOREIGN1'), assistant('', tool_calls=[call('fetch', {'k': 'OWN1'})])],
  [
    *(user('FOREIGN1'), assistant(None, tool_calls=[call('fetch', '{"k": "OWN1"}')])),
    *(result('FOREIGN2', 'fetch'), assistant('OWN2'), user('FOREIGN3'), assistant('OWN3')),
  ],
  [one | {'content': [{'type': 'text', 'text': one['content']}]} for one in PLAIN],
]


def generated_chat(draw):
  numbers = iter(range(1000))

  def text(owner):
    edges = ['', '', '', ' ', '\n', '<b>', '[1]', '"', '{', 'é', '/x', 'assistant', '</']
    words = [f'{owner}{next(numbers)}' for _ in range(draw.randint(1, 3))]
    return draw.choice(edges) + draw.choice([' ', '\n', ', ']).join(words) + draw.choice(edges)

  def reply(**fields):
    thought = {'reasoning_content': text('OWN')} if draw.random() < 0.4 else {}
    return assistant(**{'content': text('OWN')} | thought | fields)

  messages = [SYSTEM | {'content': text('FOREIGN')}] * draw.randint(0, 1)
  for _ in range(draw.randint(1, 3)):
    messages.append(user(text('FOREIGN')))
    for _ in range(draw.choice([0, 0, 1, 2])):
      made = [(name, next(numbers)) for name in ('fetch', 'store')[: draw.choice([1, 1, 2])]]
      calls = [call(name, {'k': f'OWN{number}'}, number) for name, number in made]
      messages.append(reply(tool_calls=calls, content=draw.choice(['', text('OWN')])))
      messages += [result(text('FOREIGN'), name, number) for name, number in made]
    messages.append(reply())
  return messages


class Subject:
  def __init__(self, path):
    import transformers

    self.name, source = path.stem, path.read_text()
    special = sorted({*SPELLINGS.findall(source), '<s>', '</s>'})
    chats.write_tokenizer(source, special=special, bos_token='<s>')
    self.reference = transformers.AutoTokenizer.from_pretrained('chat')
    self.stops = next(stops for name, stops in STOPS.items() if re.match(name, self.name))

  def expected(self, messages, tools, **options):
    """transformers' text, with the arguments parsed if the template takes them so."""
    parsed = copy.deepcopy(messages)
    for one in (one['function'] for m in parsed for one in m.get('tool_calls', ())):
      if isinstance(one['arguments'], str):
        one['arguments'] = json.loads(one['arguments'])
    for form in (parsed, messages):
      try:
        return self.reference.apply_chat_template(form, tools, tokenize=False, **options)
      except Exception:
        continue
    return None

  def check(self, messages):
    """Whether the chat was read."""
    tools = TOOLS if any('tool_calls' in message for message in messages) else None
    path = harness.write('a.jsonl', harness.jsonl([{'messages': messages, 'tools': tools}]))
    data = harness.packed(path, tokenizer='chat', is_training=False, batch_size=1, seq_len=16_000)
    text = self.expected(messages, tools)
    if isinstance(messages[0]['content'], list) and (
      not text or 'OWN1' not in text or "{'" in text
    ):
      text = self.expected(PLAIN, tools)  # It drops or prints a list, so it is given strings.
    calls = [one['function'] for m in messages for one in m.get('tool_calls', ())]
    words = [re.search(r'OWN\d+', str(one['arguments']))[0] for one in calls]
    is_written = text and 'OWN' in text and all(re.search(rf'{word}(?!\d)', text) for word in words)
    try:
      batches = list(data.open(batch.ModelLimits(2000)))
    except errors.UserError as error:
      assert 'chat template' in str(error) and not is_written, error
      return False
    (marked,) = harness.marked(batches, 'chat')
    # transformers drops the null content that DeepSeek R1's template needs to write a call.
    if text and (is_written or not self.name.startswith('deepseek')):
      assert re.sub('[⟦⟧]', '', marked) == text
      assert harness.token_lists(batches) == [self.reference.encode(text, add_special_tokens=False)]
    self.check_mask(marked, messages, tools)
    return True

  def check_mask(self, marked, messages, tools):
    replies = re.findall('⟦(.*?)⟧', marked, re.DOTALL)
    rest = re.sub('⟦.*?⟧', '', marked, flags=re.DOTALL)
    assert replies and 'FOREIGN' not in ''.join(replies), marked
    # With thinking off, these two leave a reply's reasoning outside their tags.
    if not re.match('(laguna.*|qwen3_5_nothink)_training', self.name):
      assert 'OWN' not in rest, marked
    # Gemma 4 writes a call's own text after its result, and the last one closes no bare call.
    has_open_turns = self.name.startswith(('gemma4', 'diffusion', 'lfm2_2_5_vl_v2')) and tools
    is_open = marked.endswith('⟧') and self.name.startswith('glm')
    for reply in replies[-1:] if has_open_turns else replies[: -1 if is_open else None]:
      assert reply.endswith(tuple(self.stops)), marked

    text, start = re.sub('[⟦⟧]', '', marked), marked.rindex('⟦') - 2 * (len(replies) - 1)
    prompt = self.expected(messages[:-1], tools, add_generation_prompt=True)
    has_prompt = prompt != self.expected(messages[:-1], tools)
    if has_prompt and prompt and text.startswith(prompt) and 'OWN' not in rest:
      assert start == len(prompt), marked


def test_the_templates_are_installed():
  assert len(TEMPLATES) > 50


@pytest.mark.parametrize('path', TEMPLATES, ids=lambda path: path.stem)
def test_a_published_template_gives_transformers_ids_and_the_assistants_mask(path):
  subject = Subject(path)
  assert any([subject.check(messages) for messages in CHATS])  # noqa: C419
  draw = random.Random(path.stem)
  for _ in range(8):
    subject.check(generated_chat(draw))
