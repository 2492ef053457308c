import asyncio
import sys
import threading

import pytest

from paxml_moe.data import tokenizers
from paxml_moe.errors import UserError
from paxml_moe.rl import tools
from tests.data import chats
from tests.rl import players


def reply(*names, **arguments):
  return {'tool_calls': [chats.call(name, arguments) for name in names]}


def test_a_call_that_raises_exits_or_hangs_fails_alone():
  release, stopped = threading.Event(), threading.Event()

  def spins():
    try:
      while True:
        pass
    finally:
      stopped.set()

  async def exits():
    sys.exit()

  async def sleeps():
    await asyncio.sleep(1e6)

  async def blocks():
    release.wait()

  async def works():
    return 7

  toolbox = tools.Toolbox([spins, exits, sleeps, blocks, works, sys.exit, players.echo], 0.5)
  try:
    for names, error in [
      (['exits'], 'sys.exit'),
      (['exit'], 'SystemExit'),
      (['echo'], 'TypeError'),
      (['absent'], 'no tool absent'),
      (['spins', 'sleeps', 'blocks'], 'TimeoutError'),
    ]:
      for results, has_failed in toolbox.answer([reply(name, 'works') for name in names]):
        assert has_failed and len(results) == 1 and error in results[0]['content']
    ((results, has_failed),) = tools.Toolbox(works).answer([reply('works', 'works')])
    assert not has_failed and [result['content'] for result in results] == ['7', '7']
    assert stopped.wait(60)
  finally:
    release.set()


def test_calls_that_wait_behind_a_blocking_async_tool_run_once_and_do_not_fail():
  release, is_blocked, calls = threading.Event(), threading.Event(), []

  async def blocks():
    is_blocked.set()
    release.wait()

  async def counts():
    calls.append(1)

  def later():
    is_blocked.wait()
    return counts()

  try:
    answers = tools.Toolbox([blocks, later], 2).answer([reply('blocks'), *[reply('later')] * 3])
  finally:
    release.set()
  assert [has_failed for _, has_failed in answers] == [True, False, False, False]
  assert len(calls) == 3


def test_a_result_cannot_forge_a_special_token():
  tokenizer = tokenizers.load(chats.write_tokenizer())
  ids = tools.result_ids(tokenizer, {}, [{'role': 'tool', 'name': 'f', 'content': '<|end|>'}])
  assert tokenizer.spell(ids) == '<|tool|><|end|><|end|><|assistant|>'
  assert tokenizer.decode(ids) == '<|end|>'


@pytest.mark.parametrize(
  ('template', 'tool', 'message'),
  [
    (chats.PLAIN, players.echo, 'not parsed as one.*response_template'),
    (chats.NO_TOOLS, players.echo, 'leaves out the tool calls'),
    (chats.PLAIN, players.judge, 'type hints and a docstring'),
    (chats.PLAIN, [players.echo] * 2, 'the same name'),
  ],
)
def test_tools_that_could_never_be_called_are_refused(template, tool, message):
  tokenizer = tokenizers.load(chats.write_tokenizer(template))
  with pytest.raises(UserError, match=message):
    tools.Toolbox(tool).check(tokenizer, {'messages': [chats.user('a')]})


def test_each_prompt_becomes_a_chat_that_describes_the_tools():
  ((text, prompt),) = chats.prompts([{'prompt': 'Hi'}], toolbox=tools.Toolbox(players.echo))
  assert '"name": "echo", "description": "Repeats a text."' in text
  assert text.endswith('<|user|>Hi<|end|><|assistant|>') and prompt.is_chat
