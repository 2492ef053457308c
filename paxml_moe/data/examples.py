"""Reads examples in their files' order, for scoring and sampling."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

from paxml_moe import errors
from paxml_moe.data import batch, folders, formats, parsing, records, tokenizers
from paxml_moe.data.records import Example

Purpose = Literal['prompt', 'score']


def read_examples(
  path: str,
  limits: batch.ModelLimits,
  tokenizer: tokenizers.Tokenizer | None = None,
  options: records.ReadOptions | None = None,
  purpose: Purpose = 'prompt',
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
  return of_records([record], limits, tokenizer, records.ReadOptions(), 'prompt', number)[0]


def of_records(
  values: Sequence[Any],
  limits: batch.ModelLimits,
  tokenizer: tokenizers.Tokenizer | None,
  options: records.ReadOptions,
  purpose: Purpose,
  first: int = 1,
) -> list[Example]:
  """One example for each record, as `read_examples` gives them. Messages count from `first`."""
  parser, survey = (
    parsing.Parser(options, limits, tokenizer, purpose),
    parsing.Survey(),
  )
  unit = 'prompt' if purpose == 'prompt' else 'input'
  numbered = (records.RawRecord(number, value) for number, value in enumerate(values, first))
  found = [parser.encode(parsed.document) for parsed in parser.parse_all(unit, numbered, survey)]
  if len(found) != len(values):
    raise errors.UserError(f'Each {unit} must be one document, and not a packed sequence.')
  survey.conclude(f'The {unit}s')
  if survey.unread:
    records.notify(f'The {unit}s: not read: {", ".join(sorted(survey.unread))}.')
  return found
