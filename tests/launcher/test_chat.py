"""`--mode=chat`, and prompts that come from no file."""

import io
import json
import re
import socket
import subprocess
import sys

import numpy as np
import pytest

from paxml_moe.data import tokenizers
from paxml_moe.errors import UserError
from paxml_moe.inference.decode_loop import Decoder
from paxml_moe.inference.sampling import Sampler
from paxml_moe.launcher.launch import Launch, WeightsAtStep
from paxml_moe.utils.formatting import printable
from tests import tiny
from tests.data import chats
from tests.data.chats import assistant, user
from tests.inference.scripted import script
from tests.jobs import harness

KNOBS = {'VOCAB_SIZE': 263, 'MAX_SEQ_LEN': 40, 'MAX_DECODE_STEPS': 6, 'TEMPERATURE': 0}


@pytest.fixture
def tokenizer(tmp_path, monkeypatch):
  monkeypatch.chdir(tmp_path)
  folder = chats.write_tokenizer(chats.PLAIN + '{# <think> #}')
  return tokenizers.load(folder).configured(None, True, None)


@pytest.fixture
def chat(tokenizer, monkeypatch):
  """Runs a chat on these lines. With `replies`, those are the model's, where \\x03 is Ctrl-C."""

  def run(lines, replies=None, is_terminal=False, status=0, **knobs):
    monkeypatch.setattr(sys, 'stdin', io.StringIO(lines))
    sys.stdin.isatty, samples = lambda: is_terminal, []
    if replies is not None:
      ids = (
        [*tokenizer.encode(text.rstrip('\x03')), *[KeyboardInterrupt()] * text.endswith('\x03')]
        for text in replies
      )
      samples = script(monkeypatch, lambda _: next(ids))
      monkeypatch.setattr(Launch, 'weights', lambda _: WeightsAtStep({}, 0))
    knobs = KNOBS | {'TOKENIZER': tokenizer.name} | knobs
    ended = harness.launch('job', '--mode=chat', '--json=chat.json', status=status, **knobs)
    return ended, [tokenizer.spell(sample.parts[0].ids) for sample in samples]

  return run


def history():
  with open('chat.json') as file:
    return json.load(file)['messages']


def test_a_reply_is_what_decode_gives_and_the_loop_compiles_once(chat, tokenizer, monkeypatch):
  traces, steps = [], Decoder.steps
  monkeypatch.setattr(Decoder, 'steps', lambda *args: traces.append(1) or steps(*args))
  ended, _ = chat('Hi\nAnd what comes then?\n', MAX_SEQ_LEN=64)
  replies = [message['content'] for message in history()[1::2]]
  assert ended.out == printable(f'{replies[0]}\n{replies[1]}\n') and len(traces) == 1
  assert ended.err.count('cut off after 6 tokens. Raise --fdl.MAX_DECODE_STEPS') == 2

  prompt = f'<|user|>Hi<|end|><|assistant|>{replies[0]}<|end|><|user|>And what comes then?<|end|>'
  flags = '--mode=decode', f'--prompt={prompt}<|assistant|>', '--output=out.jsonl'
  ended = harness.launch('job', *flags, **KNOBS, TOKENIZER='chat', PARSE_SPECIAL_TOKENS=True)
  with open('out.jsonl') as file:
    assert tokenizer.reply_text(json.load(file)['input_ids'][-6:]) == replies[1] != replies[0]
  assert '1 rollout (6 tokens)' in ended.out and 'tokens/s' in ended.out


def test_pieces_are_whole_harmless_characters_and_the_history_has_no_reasoning(chat):
  replies = ['<think>a</think>é\x1b€<|end|>', 'b<|end|>']
  ended, prompts = chat('x\n\ny\r\n', replies, MAX_DECODE_STEPS=30, MAX_SEQ_LEN=64)
  assert ended.out == '<think>a</think>é\\x1b€\n\nb\n' and 'cut off' not in ended.err
  assert prompts[1] == '<|user|>x<|end|><|assistant|>é\x1b€<|end|><|user|>y<|end|><|assistant|>'
  assert history()[1]['reasoning_content'] == 'a'


def test_a_long_conversation_loses_its_oldest_turns_and_then_the_end_of_its_reply(chat):
  lines = ['a' * 10, 'b' * 10, 'c' * 10, 'd' * 35, 'e' * 38]
  ended, prompts = chat('\n'.join(lines), ['yes<|end|>'] * 4, status=2)
  seen = [[line for line in lines if line in prompt] for prompt in prompts]
  assert seen == [lines[:1], lines[:2], lines[1:3], lines[3:4]]
  assert 'no longer sees the first 2 messages' in ended.err and ended.out == 'yes\n' * 4
  assert 'cut off after 3 tokens. Raise --fdl.MAX_SEQ_LEN' in ended.err
  assert 'Error: The message has 41 tokens' in ended.err


def test_only_in_a_terminal_a_chat_outlives_ctrl_c_and_a_refused_message(chat):
  chat(f'a\n{"b" * 50}\nc\n', ['so\x03', 'no<|end|>'], is_terminal=True)
  assert history() == [user('a'), assistant('so'), user('c'), assistant('no')]
  with pytest.raises(KeyboardInterrupt):
    chat('a\nb\n', ['so\x03', 'no<|end|>'])


def test_an_error_does_not_lose_the_turns_before_it(chat):
  chat('a\n' + 'x' * 99 + '\n', ['b<|end|>'], status=2)
  assert [message['role'] for message in history()] == ['user', 'assistant']


def test_what_a_mode_lacks_is_named(chat):
  assert 'needs a TOKENIZER with a chat template' in chat('', status=2, TOKENIZER='bytes')[0].err
  for flags in [], ['--prompt=a', '--input=b']:
    assert '--input or --prompt' in harness.launch('job', '--mode=decode', *flags, status=2).err


def test_a_lone_text_list_of_ids_or_chat_is_one_prompt(tokenizer):
  sampler = Sampler(tiny.program_of(VOCAB_SIZE=263), tokenizer)

  def spelt(prompts):
    return [tokenizer.spell(request.ids) for request in sampler.requests(prompts)]

  ids, asked = tokenizer.encode('abc'), '<|user|>abc<|end|><|assistant|>'
  for lone in 'abc', ids, ids.tolist(), list(ids), ids[None], ['abc']:
    assert spelt(lone) == ['abc']
  assert spelt([user('abc')]) == [asked] and spelt([]) == []
  assert spelt([[user('abc')], 'd', [user('abc'), assistant('e')]]) == [asked, 'd', f'{asked}e']
  assert spelt(np.array(['a', 'bc'])) == ['a', 'bc']
  with pytest.raises(UserError, match='prompt 2: '):
    spelt(['a', [user('b'), {'content': 'c'}]])


@pytest.mark.slow
def test_two_processes_answer_the_first_ones_input(tokenizer, tmp_path):
  with socket.create_server(('127.0.0.1', 0)) as server:
    place = [f'--server_addr=127.0.0.1:{server.getsockname()[1]}', '--num_hosts=2']
  knobs = KNOBS | {'TOKENIZER': 'chat', 'ICI_MESH_SHAPE': '{fsdp: 2}', 'MAX_SEQ_LEN': 64}
  arguments = harness.arguments('job', '--mode=chat', '--json=chat.json', *place, **knobs)
  (tmp_path / 'lines').write_text('Hi\nMore\n')
  with open('lines') as lines:
    hosts = [
      harness.Process(tmp_path / f'{index}', [*arguments, f'--host_idx={index}'], stdin=stdin)
      for index, stdin in enumerate([lines, subprocess.DEVNULL])
    ]
  try:
    assert [host.wait(harness.PATIENCE_SECONDS) for host in hosts] == [0, 0]
  finally:
    for host in hosts:
      host.kill()
  replies = printable(''.join(f'{message["content"]}\n' for message in history()[1::2]))
  printed = [re.sub(r'\[Gloo\].*\n', '', (tmp_path / f'{n}.out').read_text()) for n in (0, 1)]
  assert len(history()) == 4 and printed == [replies, '']
