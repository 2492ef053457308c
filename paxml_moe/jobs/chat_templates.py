"""The chat template that a job has learnt, which a run that starts from its weights takes over."""

import dataclasses

from paxml_moe.data.tokenizers import Tokenizer
from paxml_moe.data.tokenizers.chat_format import ChatFormat
from paxml_moe.jobs import restore
from paxml_moe.jobs.folder import JobFolder


@dataclasses.dataclass(frozen=True)
class LearntTemplate:
  """The CHAT_TEMPLATE that the newest checkpoint at `path` has kept."""

  path: str

  def __call__(self, tokenizer: Tokenizer) -> ChatFormat | None:
    """None if it has none, or has it for another vocabulary, where its tokens have other ids."""
    record = restore.peek_record(JobFolder(self.path).path)
    kept = record and (record.input_position or {}).get('chat_template')
    if record and kept and f'vocabulary {tokenizer.vocabulary_digest}' in record.data['tokenizer']:
      return ChatFormat.from_json(kept)
    return None
