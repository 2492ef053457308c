"""Inspects each document, and tells a `Survey` what the user should know about it."""

from typing import Any, cast

from paxml_moe import errors
from paxml_moe.data import chat, documents, long_examples, records, routes
from paxml_moe.data.long_examples import RowLimit
from paxml_moe.data.survey import Survey
from paxml_moe.data.tokenizers import Tokenizer

_SPELT_OUT = (
  'the text spells a special token, such as {}, which stays ordinary text. To make it the token, '
  'set PARSE_SPECIAL_TOKENS=True.'
)
_NO_BOS = (
  "no BOS starts the text, as in transformers, though the tokenizer's config has add_bos_token. "
  'Choose with ADD_BOS=True or False.'
)
_ESTIMATE_MARGIN = 1.1
_MAX_REMEMBERED_WORDS, _LONGEST_REMEMBERED_WORD = 1 << 18, 64


class Reviewer:
  """Reviews documents for one tokenizer. `row_limit` is None where they are not packed."""

  def __init__(
    self, tokenizer: Tokenizer | None, row_limit: RowLimit | None, reading_version: int
  ) -> None:
    # The cast is safe: without a tokenizer, text records are refused before they are reviewed.
    self._tokenizer = cast(Tokenizer, tokenizer)
    self._row_limit, self._reading_version = row_limit, reading_version
    self._further_tokens: dict[bytes, int] = {}  # For each word seen, its token count minus one.

  def review(self, content: documents.Content, survey: Survey) -> None:
    if isinstance(content, str):
      self._review_text(content, survey)
    elif isinstance(content, records.Example):
      if content.routed_experts is not None and routes.looks_uncaptured(content.routed_experts):
        self._check_not_misread('replayed routes that are all zeros')
        raise records.BrokenRecordError(f'routed_experts {routes.UNCAPTURED}')
      if kind := long_examples.kind_of(content):
        survey.used_options.add('long_examples')
        self._review_length(len(content.input_ids), kind, survey)
      survey.count_batch_fields(content)
    else:
      survey.used_options.add('long_examples')
      if isinstance(content, documents.Preference):
        self._review_preference(content, survey)
      elif not self._surely_fits(text := self._review_text(content, survey)):
        tokenizer, is_pair = self._tokenizer, isinstance(content, documents.Pair)
        tokens = len(tokenizer.encode_document(text)) if is_pair else tokenizer.count_tokens(text)
        self._review_length(tokens, long_examples.MASKED, survey)
    survey.documents += 1

  def _review_text(self, content: Any, survey: Survey) -> str:
    """Reviews a string, a `Pair` or a rendered chat, and returns its whole text."""
    tokenizer = self._tokenizer
    survey.used_options.add('tokenizer')
    if isinstance(content, chat.Rendering):
      if tokenizer.split_template_token:
        self._check_not_misread(f"split the template's token {tokenizer.split_template_token}")
      text, spelt_out = content.text, content.spelt_out
      survey.used_options.add('chat_template')
      for warning in content.warnings:
        survey.note(warning)
      if tokenizer.reads_date:
        survey.used_options.add('chat_date')
    else:
      text = content if isinstance(content, str) else ''.join(content)
      spelt_out = tokenizer.special_token_in(text)
      if tokenizer.overlooks_config_bos:
        survey.note(_NO_BOS)
      survey.used_options.add('add_bos')
    if tokenizer.parses_special_tokens:
      survey.used_options.add('parse_special_tokens')
    if spelt_out:
      survey.spelt_out = survey.spelt_out or spelt_out
      survey.note(_SPELT_OUT.format(survey.spelt_out))
    return text

  def _review_preference(self, pair: documents.Preference, survey: Survey) -> None:
    chosen, rejected = (self._review_text(answer, survey) for answer in pair)
    if chosen == rejected:
      survey.note('the two answers are the same, so the pair teaches nothing.')
    if not (limit := self._row_limit) or self._surely_fits(chosen, rejected):
      return
    example = documents.encode(pair, self._tokenizer, True)
    self._review_length(len(example.input_ids), long_examples.PREFERENCE_PAIR, survey)
    if limit.choice == 'truncate' and len(example.input_ids) > limit.seq_len + 1:
      kept = long_examples.truncated(example, limit.seq_len + 1)
      survey.dropped += not len(limit.fit(example).input_ids)
      if long_examples.has_same_answers(kept):
        if long_examples.has_loss(kept):
          self._check_not_misread('compared two answers that are the same once truncated')
        survey.note(
          'the two answers do not differ within a row (MAX_SEQ_LEN), so the pair is dropped.'
        )

  def _check_not_misread(self, what: str) -> None:
    """Stops a job that release 0.1.0 or 0.2.0 began. Scoring and sampling go on."""
    if self._reading_version < 3 and self._row_limit:
      raise records.MisreadError.of(what)

  def _surely_fits(self, *texts: str) -> bool:
    """Whether the texts fit a row together, as far as that shows without tokenizing them.

    No text has more tokens than bytes. For a longer one, the counts of its words are added up,
    since tokenizers start a token at each space. That is many times quicker than tokenizing it,
    as most words recur. The packer checks each example's true length.
    """
    if self._row_limit is None:
      return True
    room, encoded = self._row_limit.seq_len + 1 - 3 * len(texts), ' '.join(texts).encode()
    if len(encoded) <= room:
      return True
    words, known = encoded.split(b' '), self._further_tokens

    def estimate() -> float:
      # For a word that has not been tokenized yet, assume the worst: one token for each byte.
      return _ESTIMATE_MARGIN * (len(words) + sum(map(known.get, words, map(len, words))))

    if estimate() <= room:
      return True
    if len(words) > room or len(known) > _MAX_REMEMBERED_WORDS:
      return False
    for word in set(words).difference(known):
      if len(word) <= _LONGEST_REMEMBERED_WORD:
        known[word] = self._tokenizer.count_tokens(f' {word.decode()}') - 1
    return estimate() <= room

  def _review_length(self, tokens: int, kind: str, survey: Survey) -> None:
    if (limit := self._row_limit) and tokens > limit.seq_len + 1:
      try:
        limit.check(tokens, kind)
        survey.note(limit.fate)
      except errors.UserError as refusal:
        survey.refuse_length(tokens, refusal)
      survey.dropped += limit.choice == 'drop'
