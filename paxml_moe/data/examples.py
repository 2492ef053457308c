"""Reads examples in their files' order, for scoring and sampling."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal

from paxml_moe import errors
from paxml_moe.data import batch, folders, formats, parsing, records, tokenizers
from paxml_moe.data.records import Example


def read_examples(
  path: str,
  limits: batch.ModelLimits,
  tokenizer: tokenizers.Tokenizer | None = None,
  options: records.ReadOptions | None = None,
  purpose: Literal['prompt', 'score'] = 'prompt',
) -> Iterator[Example]:
  """One example for each document. Text has no end token.

  As a `prompt`, a chat ends where a reply would begin, and a pair has no completion. To `score`,
  both are as in training.
  """
  parser = parsing.Parser(options or records.ReadOptions(), limits, tokenizer, purpose)
  survey = parsing.Survey()
  for file in folders.find([path], False, parser.options):
    for parsed in parser.parse_all(*formats.read_prompts(file, parser.options), survey):
      yield parser.encode(parsed.document)
  if not survey.documents:
    raise errors.UserError(f'{path} is empty: it holds no records.')
  survey.conclude(path)
  survey.log(path)


def prompt_of(
  record: Mapping[str, Any],
  limits: batch.ModelLimits,
  tokenizer: tokenizers.Tokenizer | None,
  number: int = 1,
) -> Example:
  """A record as a prompt, with the checks and warnings of a file's. They call it by `number`."""
  parser = parsing.Parser(records.ReadOptions(), limits, tokenizer, 'prompt')
  survey = parsing.Survey()
  (parsed,) = parser.parse_all('prompt', [records.RawRecord(number, record)], survey)
  survey.conclude('The prompts')
  return parser.encode(parsed.document)
