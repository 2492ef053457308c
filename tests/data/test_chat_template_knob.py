"""CHAT_TEMPLATE: any tokenizer takes any template."""

import json
import logging
import os
import pathlib
import random

import pytest
import sentencepiece
import transformers

from paxml_moe.data import batch, documents, inputs, tokenizers
from paxml_moe.data.tokenizers.chat_format import ChatFormat
from paxml_moe.errors import UserError
from paxml_moe.hf.tokenizer_files import tokenizer_files
from tests.data import chats, harness, vocabularies
from tests.data.chats import CHATML, assistant, user

CHAT = [user('Hi'), assistant('Yes')]
LIMITS = batch.ModelLimits(1000)
WORDS = [
  'the',
  'cat',
  'sat',
  'on',
  'a',
  'mat',
  'naïve',
  '✓',
  '42',
  'ﬁn',
  'Z',
  ' ',
  '  ',
  '\n',
  '\t',
  '.',
]


def random_texts(count):
  draw = random.Random(0)
  pieces = ([draw.choice(WORDS) + draw.choice(['', ' ']) for _ in range(8)] for _ in range(count))
  return ['x' * (number % 2) + ''.join(words) for number, words in enumerate(pieces)]


def write_pieces(**options):
  sentencepiece.SentencePieceTrainer.train(
    sentence_iterator=iter([*random_texts(200), 'user assistant']),
    model_prefix='pieces',
    vocab_size=330,
    hard_vocab_limit=False,
    minloglevel=2,
    **options,
  )
  return 'pieces.model'


def write_bare_bpe():
  vocabularies.write_bpe()
  os.rename('model/tokenizer.json', 'bare.json')
  return 'bare.json'


LLAMA = {'normalization_rule_name': 'identity', 'remove_extra_whitespaces': False}
BASES = {
  'bytes': lambda: 'bytes',
  'unigram': write_pieces,
  'bpe pieces': lambda: write_pieces(model_type='bpe', byte_fallback=True, **LLAMA),
  'a bare tokenizer.json': write_bare_bpe,
  'a chat model': chats.write_tokenizer,
}


def templated(base='bytes', source=CHATML):
  return tokenizers.load(base, chat_format=ChatFormat.read(harness.write('t.jinja', source)))


def exported(tokenizer):
  for name, content in tokenizer_files(tokenizer, False, False).items():
    harness.write(pathlib.Path('out', name), content)
  return transformers.AutoTokenizer.from_pretrained('out')


def ids_of(tokenizer, messages, purpose='learn'):
  return tokenizer.encode_chat(documents.render({'messages': messages}, tokenizer, purpose))[0]


@pytest.mark.parametrize('kind', BASES)
def test_text_keeps_its_ids_and_transformers_encodes_chats_alike(kind):
  plain = tokenizers.load(BASES[kind]())
  ours = templated(plain.name)
  theirs, start = exported(ours), plain.vocab_size
  assert theirs.convert_tokens_to_ids(['<|im_start|>', '<|im_end|>']) == [start, start + 1]
  assert ours.stop_ids == [plain.eos_id, start + 1] and theirs.eos_token_id == plain.eos_id
  for text in random_texts(60):
    assert theirs(text).input_ids == plain.encode_prompt(text).tolist()
    assert ours.encode_document(text).tolist() == plain.encode_document(text).tolist()
    chat = [user(text), assistant(text[::-1])]
    assert ids_of(ours, chat).tolist() == theirs.apply_chat_template(chat)['input_ids']
    prompt = theirs.apply_chat_template(chat[:1], add_generation_prompt=True)['input_ids']
    assert ids_of(ours, chat[:1], 'prompt').tolist() == prompt


def test_bytes_that_are_no_character_spoil_only_themselves():
  ours = templated()
  ids = [*ours.encode('né'), *ours.encode('✓')[:2], *ours.encode('!')]
  assert ours.reply_text(ids) == exported(ours).decode(ids) == 'né\ufffd!'


def test_the_reply_and_its_end_have_the_loss():
  ours = templated()
  ids, has_loss = ours.encode_chat(documents.render({'messages': CHAT}, ours, 'learn'))
  assert ids[has_loss].tolist() == [*(byte + 3 for byte in b'Yes'), 260]


def test_a_model_lends_its_template_and_only_the_tokens_that_it_writes():
  source = chats.TURNS % '{{ m.content }}STOP' + chats.PROMPT
  lent = ChatFormat.read(chats.write_tokenizer(source, special=['STOP']))
  ours = tokenizers.load('bytes', chat_format=lent)
  assert ours.new_tokens == ['<|user|>', 'STOP', '<|assistant|>', '<|tool|>', '<|system|>']
  assert ours.stop_ids == [1, 260]


@pytest.mark.slow
@pytest.mark.parametrize('file', chats.PUBLISHED[::10], ids=lambda file: file.stem)
def test_published_templates_work_with_bytes(file):
  ours = templated(source=file.read_text())
  chat = ours.chat_template()._in_its_form(CHAT)
  assert ids_of(ours, chat).tolist() == exported(ours).apply_chat_template(chat)['input_ids']


@pytest.mark.parametrize(
  ('content', 'problem'),
  [
    ('{% for %}', 'CHAT_TEMPLATE t.jinja: the chat template is not valid'),
    ('Hello', "leaves out the assistant's replies"),
    ('', "leaves out the assistant's replies"),
    ('{{ raise_exception("No") }}', 'a plain chat cannot be rendered'),
    (b'\xff\xfe', 'cannot be read'),
  ],
)
def test_what_is_no_template_is_refused(content, problem):
  with pytest.raises(UserError, match=problem):
    templated(source=content)


def test_a_name_that_gives_no_template_is_refused():
  with pytest.raises(UserError, match="Cannot find CHAT_TEMPLATE './none.jinja'"):
    ChatFormat.read('./none.jinja')
  with pytest.raises(UserError, match='CHAT_TEMPLATE chat has no chat template'):
    ChatFormat.read(chats.write_tokenizer(None))


def test_a_template_that_never_ends_a_reply_is_reported(caplog):
  with caplog.at_level(logging.WARNING):
    templated(source='{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}')
  assert 'will not learn to stop' in caplog.text


def chat_input(data='chats.jsonl', template=CHATML, **fields):
  harness.write('chats.jsonl', harness.jsonl([{'messages': CHAT}] * 4))
  name = template and harness.write('t.jinja', template)
  return harness.packed(data, tokenizer='bytes', seq_len=64, chat_template=name, **fields)


def test_the_errors_say_what_to_set():
  with pytest.raises(UserError, match='Set CHAT_TEMPLATE'):
    chat_input(template=None).open(LIMITS)
  with pytest.raises(UserError, match='VOCAB_SIZE=261, .* of 260 tokens also ADDED_TOKENS=1'):
    chat_input().open(batch.ModelLimits(260))


def test_a_changed_template_is_other_data_and_is_not_read_from_the_cache():
  first = chat_input()
  identity, rows = first.identity(LIMITS), next(first.open(LIMITS))
  assert chat_input().identity(LIMITS) == identity
  other = chat_input(template=CHATML.replace('m.content', 'm.content * 2'))
  assert other.identity(LIMITS) != identity
  assert next(other.open(LIMITS)).input_ids.tolist() != rows.input_ids.tolist()


def test_a_cursor_keeps_the_template_and_a_new_one_keeps_its_ids():
  reader = chat_input().open(LIMITS)
  cursor, expected = json.loads(json.dumps(reader.cursor())), next(reader)
  edited = chat_input(template='<|new|>' + CHATML)
  assert next(edited.open(LIMITS, cursor=cursor)).input_ids.tolist() == expected.input_ids.tolist()
  renewed = edited.continuing(cursor).with_template_reread()
  assert renewed.load_tokenizer().new_tokens == ['<|im_start|>', '<|im_end|>', '<|new|>']


def test_tokenized_chats_need_their_template_and_tokenized_text_does_not():
  inputs.tokenize_corpus(chat_input(), 'chats')
  assert 260 in next(chat_input('chats').open(LIMITS)).labels
  for template, which in (None, 'with a CHAT_TEMPLATE'), ('<|new|>' + CHATML, 'with another'):
    with pytest.raises(UserError, match=which):
      chat_input('chats', template).open(LIMITS)
  inputs.tokenize_corpus(chat_input(harness.write('a.txt', 'Some text.\n'), None), 'text')
  assert next(chat_input('text').open(LIMITS)).weights.any()
