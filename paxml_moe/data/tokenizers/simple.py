"""The tokenizers that have no settings and no chat template."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from paxml_moe import errors
from paxml_moe.data.tokenizers.base import Tokenizer, digest


class ByteTokenizer(Tokenizer):
  """UTF-8 bytes with the ids of `seqio.ByteVocabulary`: padding, EOS and unknown come first."""

  name = vocabulary_digest = 'bytes'
  _FIRST_BYTE = 3
  vocab_size = _FIRST_BYTE + 256
  eos_id = 1

  def encode(self, text: str) -> np.ndarray:
    return np.add(np.frombuffer(text.encode(), np.uint8), self._FIRST_BYTE, dtype=np.int32)

  def decode(self, ids: Iterable[int]) -> str:
    values = (int(token) - self._FIRST_BYTE for token in ids)
    return bytes(value for value in values if 0 <= value < 256).decode(errors='replace')

  def as_huggingface(self) -> tuple[str, dict[str, Any]]:
    from paxml_moe.data.tokenizers import conversion

    converted = conversion.of_bytes()
    return converted.to_str(), self.usual_config(converted)

  def seqio_vocabulary(self) -> Any:
    from paxml_moe.data.tokenizers.seqio_vocabulary import seqio

    return seqio.ByteVocabulary()


class SentencePieceTokenizer(Tokenizer):
  def __init__(self, name: str, model: bytes) -> None:
    import sentencepiece

    self._processor = sentencepiece.SentencePieceProcessor()
    try:
      self._processor.LoadFromSerializedProto(model)
    except (RuntimeError, ValueError):
      raise errors.UserError(f'TOKENIZER {name} is not a SentencePiece model.') from None
    self.name, self.vocabulary_digest = name, digest(model)
    self.vocab_size = self._processor.vocab_size()
    bos, eos = self._processor.bos_id(), self._processor.eos_id()
    self.bos_id, self.eos_id = (bos if bos >= 0 else None), (eos if eos >= 0 else None)
    self.adds_bos = self.bos_id is not None

  def encode(self, text: str) -> np.ndarray:
    return np.array(self._processor.encode(text), np.int32)

  def decode(self, ids: Iterable[int]) -> str:
    return self._processor.decode([int(token) for token in ids if 0 <= token < self.vocab_size])

  def as_huggingface(self) -> tuple[str, dict[str, Any]]:
    from paxml_moe.data.tokenizers import conversion

    model = self._processor.serialized_model_proto()
    converted = conversion.of_sentencepiece(self.name, model, self.bos_id)
    return converted.to_str(), self.usual_config(converted)
