"""The `bytes` and SentencePiece tokenizers as those of the `tokenizers` library, with equal ids."""

from typing import Any

import tokenizers as library
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from paxml_moe import errors

_SPACE = '▁'


def of_bytes() -> library.Tokenizer:
  """Byte-level BPE with no merges, after padding, EOS and unknown."""
  special = ['<pad>', '</s>', '<unk>']
  # Byte-level BPE spells a printable byte as itself, and the others in order from U+0100 on.
  alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
  stand_ins = (letter for letter in alphabet if ord(letter) >= 256)
  letters = [chr(byte) if chr(byte) in alphabet else next(stand_ins) for byte in range(256)]
  vocabulary = {name: number for number, name in enumerate(special + letters)}
  tokenizer = library.Tokenizer(models.BPE(vocabulary, []))
  tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
  tokenizer.decoder = decoders.ByteLevel()
  tokenizer.add_special_tokens(special)
  return tokenizer


def of_sentencepiece(name: str, content: bytes, bos_id: int | None) -> library.Tokenizer:
  """Encodes each stretch of text between special tokens as the SentencePiece model would."""
  from sentencepiece import sentencepiece_model_pb2

  proto = sentencepiece_model_pb2.ModelProto.FromString(content)  # type: ignore[attr-defined]
  spec, kinds = proto.normalizer_spec, proto.SentencePiece
  tokenizer = library.Tokenizer(_model(name, proto))
  steps: list[normalizers.Normalizer] = []
  if spec.precompiled_charsmap:
    steps.append(normalizers.Precompiled(spec.precompiled_charsmap))
  if spec.remove_extra_whitespaces:
    steps.append(normalizers.Replace(library.Regex(r'\A +| +\z|(?<= ) +'), ''))
  steps += [normalizers.Prepend(_SPACE)] * spec.add_dummy_prefix
  tokenizer.normalizer = normalizers.Sequence([*steps, normalizers.Replace(' ', _SPACE)])
  undoing = [decoders.Replace(_SPACE, ' '), decoders.ByteFallback(), decoders.Fuse()]
  tokenizer.decoder = decoders.Sequence(undoing + [decoders.Strip(' ', 1)] * spec.add_dummy_prefix)
  tokenizer.add_tokens([
    library.AddedToken(piece.piece, special=piece.type != kinds.USER_DEFINED, normalized=False)
    for piece in proto.pieces
    if piece.type in (kinds.CONTROL, kinds.UNKNOWN, kinds.USER_DEFINED)
  ])  # fmt: skip
  if bos_id is not None:
    bos = proto.pieces[bos_id].piece
    tokenizer.post_processor = processors.TemplateProcessing(
      single=[bos, '$A'], special_tokens=[(bos, bos_id)]
    )
  return tokenizer


def _model(name: str, proto: Any) -> models.Model:
  spec, scored = proto.trainer_spec, [(piece.piece, piece.score) for piece in proto.pieces]
  if spec.model_type == spec.WORD or spec.treat_whitespace_as_suffix:
    raise errors.UserError(
      f'TOKENIZER {name} splits words in a way that transformers cannot, so it cannot take a '
      'CHAT_TEMPLATE. Use a unigram or BPE model that puts spaces in front of words.'
    )
  if spec.model_type == spec.UNIGRAM:
    return models.Unigram(scored, spec.unk_id, spec.byte_fallback)
  ids = {piece: number for number, (piece, _) in enumerate(scored)}
  # SentencePiece joins whichever two neighbours make the piece with the highest score.
  merges = [
    (piece[:cut], piece[cut:])
    for piece, _ in sorted(scored, key=lambda entry: -entry[1])
    for cut in range(1, len(piece))
    if piece[:cut] in ids and piece[cut:] in ids
  ]
  unknown = scored[spec.unk_id][0]
  return models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=spec.byte_fallback)
