"""Sampled ids become messages, as transformers parses them."""

import pytest
import transformers

from paxml_moe.data import tokenizers
from paxml_moe.errors import UserError
from tests.data import chats

CHANNELS = {
  'defaults': {'role': 'assistant'},
  'start_anchor': '<|assistant|>',
  'fields': {
    'thinking': {'open': '<|reason|>', 'close': '<|answer|>'},
    'content': {'close': '<|end|>'},
  },
}
TAGS = chats.PLAIN + '{# <think> <tool_call> #}'
CALL = {'type': 'function', 'function': {'name': 'f', 'arguments': {'a': 1}}}
WRITTEN_CALL = '<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>'


def load(template=chats.PLAIN, special=('<|reason|>', '<|answer|>'), **settings):
  folder = chats.write_tokenizer(template, special=special, **settings)
  return tokenizers.load(folder).configured(None, True, None)


def parse(tokenizer, text, prompt=''):
  message = tokenizer.parse_reply(tokenizer.encode(text), tokenizer.encode(prompt))
  assert message.pop('role') == 'assistant'
  return message


@pytest.mark.parametrize(
  ('prompt', 'text'),
  [('', '<|reason|>maybe 5<|answer|>4<|end|>'), ('<|reason|>', 'é<|answer|>4'), ('', '4<|end|>')],
)
def test_a_response_template_gives_what_transformers_gives(prompt, text):
  ours = load(response_template=CHANNELS)
  ids, before = (ours.encode(part).tolist() for part in (text, f'a<|assistant|>{prompt}'))
  theirs = transformers.AutoTokenizer.from_pretrained(ours.name).parse_response(ids, prefix=before)
  assert ours.parse_reply(ids, before) == theirs and theirs['content'] == '4'


def test_a_special_token_that_is_spelt_in_plain_tokens_stays_text():
  tokenizer = load(response_template=CHANNELS)
  ids = tokenizer.configured(None, False, None).encode('<|reason|>5<|end|>4')
  assert tokenizer.parse_reply([*ids, tokenizer.eos_id])['content'] == '<|reason|>5<|end|>4'


def test_without_a_template_special_tokens_still_keep_texts_apart():
  assert parse(load(), '<|reason|>maybe 5<|answer|>4<|end|>') == {'content': 'maybe 5\n4'}


@pytest.mark.parametrize('special', [(), ('<think>', '</think>', '<tool_call>', '</tool_call>')])
@pytest.mark.parametrize(
  ('prompt', 'text', 'expected'),
  [
    ('', '<think>\n5\n</think>\n\n4<|end|>', {'reasoning_content': '5', 'content': '4'}),
    ('', '5</think>4', {'reasoning_content': '5', 'content': '4'}),
    ('<think>\n', 'cut off', {'reasoning_content': 'cut off', 'content': ''}),
    ('', f'a\n{WRITTEN_CALL}\n{WRITTEN_CALL}<|end|>', {'content': 'a', 'tool_calls': [CALL] * 2}),
  ],
)
def test_think_and_tool_call_tags_need_no_template(prompt, text, expected, special):
  assert parse(load(TAGS, special), text, prompt) == expected


@pytest.mark.parametrize('call', ['{"name": "f"', '[1]', '{"name": 1}', '{}'])
def test_a_malformed_call_is_content(call):
  text = f'<tool_call>{call}</tool_call>'
  assert parse(load(TAGS), text + '<|end|>') == {'content': text}


def test_an_invalid_template_is_an_error_and_not_a_malformed_reply():
  with pytest.raises(UserError, match='response_template is not valid'):
    parse(load(response_template={'fields': {}}), '4')
