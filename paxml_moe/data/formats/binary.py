"""Parquet, Arrow, and TFRecord files of tf.train.Example."""

import contextlib
import itertools
import struct
from collections.abc import Iterable, Iterator
from typing import Any

from paxml_moe import errors
from paxml_moe.data import fields, files, records

_ROWS_AT_ONCE = 64
_FRAME_HEADER = struct.Struct('<QI')  # A TFRecord's length, then the checksum of that length.
_CHECKSUM = struct.Struct('<I')


def recognize(file: files.DataFile) -> str | None:
  with file.open() as stream:
    head = stream.read(_FRAME_HEADER.size)
  return 'parquet' if head.startswith(b'PAR1\x15') else 'tfrecord' if _is_frame(head) else None


def read_columns(file: files.DataFile, options: records.ReadOptions) -> Iterator[records.RawRecord]:
  """The rows of a Parquet or Arrow file. MAX_RECORD_BYTES is applied later, by the parser."""
  import pyarrow.parquet

  # Parquet is also recognized by its first bytes, but Arrow only by the file's name.
  kind = 'Arrow' if file.named_format == 'arrow' else 'Parquet'
  with file.open() as stream:
    try:
      if kind == 'Parquet':
        table = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
        chunks = table.iter_batches(_ROWS_AT_ONCE, use_threads=False)
      else:
        # Arrow's file format is its stream format, which `datasets` saves, after an 8-byte header.
        stream.seek(8 if stream.read(6) == b'ARROW1' else 0)
        chunks = pyarrow.ipc.open_stream(stream)
      for number, row in enumerate(_rows(chunks), 1):
        yield records.RawRecord(number, records.without_nested_nulls(row))
    except (pyarrow.ArrowException, ValueError, KeyError) as error:
      raise errors.UserError(f'{file.name} is not a valid {kind} file: {error}') from None


def _rows(chunks: Iterable[Any]) -> Iterator[dict[str, Any]]:
  for chunk in chunks:
    names = chunk.schema.names
    if repeated := [name for name in names if names.count(name) > 1]:
      raise ValueError(f'two columns are named {repeated[0]!r}. Rename one.')
    # Converting Arrow maps to dicts is 3 times slower, so ask for it only if a column has maps.
    maps = 'strict' if 'map<' in str(chunk.schema.types) else None
    for start in range(0, len(chunk), _ROWS_AT_ONCE):
      yield from chunk.slice(start, _ROWS_AT_ONCE).to_pylist(maps_as_pydicts=maps)


def _is_frame(head: bytes) -> bool:
  return len(head) == _FRAME_HEADER.size and _FRAME_HEADER.unpack(head)[1] == _checksum(head[:8])


def read_tfrecord(
  file: files.DataFile, options: records.ReadOptions
) -> Iterator[records.RawRecord]:
  """Reads the framing by hand, as TensorFlow takes no open file and stops at a damaged record."""
  with file.open() as stream:
    for number in itertools.count(1):
      where = f'{file.name}, record {number}'
      if not (header := stream.read(_FRAME_HEADER.size)):
        return
      if not _is_frame(header):
        raise errors.UserError(f'{where}: the file is damaged here, or is not a TFRecord file.')
      length, _ = _FRAME_HEADER.unpack(header)
      if length > options.max_record_bytes:
        raise errors.UserError(f'{where}: {options.too_large()}')
      content, checksum = stream.read(length), stream.read(_CHECKSUM.size)
      if checksum == _CHECKSUM.pack(_checksum(content)):
        yield records.RawRecord(number, _features(content))
      else:
        problem = 'the record is damaged or cut short: its checksum is wrong.'
        yield records.RawRecord(number, records.BrokenRecordError(problem))


def _checksum(content: bytes) -> int:
  import google_crc32c

  crc = google_crc32c.value(content)
  return (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF


def _features(content: bytes) -> dict[str, Any] | records.BrokenRecordError:
  with errors.prefixed('TFRecord files need `pip install tensorflow`:', ImportError):
    import tensorflow as tf
    from google.protobuf import message

  try:
    example = tf.train.Example.FromString(content)
  except message.DecodeError:
    return records.BrokenRecordError('the record is not a tf.train.Example.')
  features: dict[str, Any] = {}
  for name, feature in sorted(example.features.feature.items()):
    value: Any = list(getattr(feature, feature.WhichOneof('kind') or 'bytes_list').value)
    if len(feature.bytes_list.value) == 1:
      value = value[0]
      if records.field_key(name) not in fields.BESIDE_INPUT_IDS:
        with contextlib.suppress(UnicodeDecodeError):
          value = value.decode()
    features[name] = value
  return features
