"""Reads examples in their files' order, for scoring and sampling."""

from collections.abc import Iterator

from paxml_moe import errors
from paxml_moe.data import batch, files, formats, parsing, records, tokenizers
from paxml_moe.data.records import Example
from paxml_moe.data.routes import check_routes

__all__ = ['Example', 'check_routes', 'read_examples']


def read_examples(
  path: str,
  limits: batch.ModelLimits,
  tokenizer: tokenizers.Tokenizer | None = None,
  options: records.ReadOptions | None = None,
) -> Iterator[Example]:
  """One example for each record. Text and messages become prompts, which have no end token."""
  parser = parsing.Parser(options or records.ReadOptions(), limits, tokenizer, as_prompts=True)
  survey = parsing.Survey()
  for file in files.expand([path]):
    for parsed in parser.parse_all(*formats.read(file, parser.options), survey):
      yield parser.encode(parsed.document)
  if not survey.documents:
    raise errors.UserError(f'{path} is empty: it holds no records.')
