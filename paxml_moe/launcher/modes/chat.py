"""`--mode=chat`."""

import contextlib
import logging
import sys
from typing import Any

import jax

from paxml_moe.distributed import processes
from paxml_moe.errors import UserError
from paxml_moe.inference.chat import Chat
from paxml_moe.launcher.launch import Launch
from paxml_moe.launcher.modes.decode import warn_of_unused_knobs
from paxml_moe.model.model import Weights
from paxml_moe.utils import activity
from paxml_moe.utils.formatting import printable

_log = logging.getLogger(__name__)


def run(launch: Launch) -> dict[str, Any]:
  if (tokenizer := launch.tokenizer) is None or not tokenizer.has_chat_template:
    raise UserError(
      '--mode=chat needs a TOKENIZER with a chat template, or a model that has learnt chats with a '
      'CHAT_TEMPLATE. To continue plain text, use --mode=decode --prompt=TEXT.'
    )
  warn_of_unused_knobs(launch)
  chat, loaded = Chat(launch.program, tokenizer), launch.weights()
  # Ctrl-C can stop a reply only in a single process: in a cluster, the others would keep decoding.
  is_forgiving = sys.stdin.isatty() and jax.process_count() == 1
  if is_forgiving:
    with contextlib.suppress(ImportError):
      import readline  # noqa: F401  Gives `input` line editing.
    _log.info('Ctrl-C stops a reply, and Ctrl-D ends the chat.')
  launch.partial_result = result = {'step': loaded.step, 'messages': chat.messages}
  with activity.doing(None):
    while (line := processes.from_leader(_next_line)) is not None:
      try:
        _answer(chat, loaded.weights, line)
      except (KeyboardInterrupt, UserError) as error:
        if not is_forgiving:
          raise
        _log.warning('%s', str(error) or 'The reply was stopped.')
  return result


def _next_line() -> str | None:
  try:
    return input('> ' if sys.stdin.isatty() else '').removesuffix('\r')
  except EOFError:
    print(end='\n' * sys.stdin.isatty())
    return None
  except UnicodeDecodeError as error:
    raise UserError(f'Standard input is not valid {error.encoding}.') from None


def _answer(chat: Chat, weights: Weights, line: str) -> None:
  with activity.doing('preparing the reply') as work:

    def write(text: str) -> None:
      work.name = None  # A heartbeat would break into the reply.
      if processes.is_leader():
        print(printable(text), end='', flush=True)

    if line.strip():
      chat.reply(weights, line, write)
    else:
      write('\n')
