"""Tokenizers for SeqIO. It needs TensorFlow, which takes seconds to import."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import seqio
import tensorflow as tf

__all__ = ['TokenizerVocabulary', 'seqio']

# Keep TensorFlow off the GPUs, which JAX needs. This fails if TensorFlow has already used them.
with contextlib.suppress(RuntimeError):
  tf.config.set_visible_devices([], 'GPU')


class TokenizerVocabulary(seqio.Vocabulary):
  """Any `Tokenizer` as a SeqIO vocabulary."""

  # Plain attributes replace the base class's read-only properties, for `__init__` to set.
  bos_id = eos_id = unk_id = _base_vocab_size = None

  def __init__(self, tokenizer: Any) -> None:
    super().__init__()
    self._tokenizer, self._base_vocab_size = tokenizer, tokenizer.vocab_size
    self.bos_id, self.eos_id = tokenizer.bos_id, tokenizer.eos_id

  def __eq__(self, other: object) -> bool:
    return isinstance(other, TokenizerVocabulary) and hash(self) == hash(other)

  def __hash__(self) -> int:
    return hash(self._tokenizer.fingerprint)

  def _encode(self, s: str | bytes) -> list[int]:
    return self._tokenizer.encode(s.decode() if isinstance(s, bytes) else s).tolist()

  def _decode(self, ids: Sequence[int]) -> str:
    return self._tokenizer.decode(ids)

  def _encode_tf(self, s: Any) -> Any:
    ids = tf.numpy_function(lambda text: np.array(self._encode(text), np.int32), [s], tf.int32)
    return tf.ensure_shape(ids, [None])

  def _decode_tf(self, ids: Any) -> Any:
    def decode(rows: np.ndarray) -> Any:
      return (
        self.decode(rows).encode() if rows.ndim == 1 else np.array([*map(decode, rows)], object)
      )

    return tf.numpy_function(decode, [ids], tf.string)

  # SeqIO's `decode_tf` overwrites what follows EOS with id 0, which here may be a real token.
  decode_tf = _decode_tf
