"""Parquet, Arrow, and TFRecord files of tf.train.Example. None needs TensorFlow."""

import contextlib
import functools
import itertools
import struct
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any

from paxml_moe import errors
from paxml_moe.data import fields, files, records

_ROWS_AT_ONCE = 64
_FRAME_HEADER = struct.Struct('<QI')  # A record's length, and the checksum of that length.
_CHECKSUM = struct.Struct('<I')


def recognize(file: files.File) -> str | None:
  with file.open() as stream:
    head = stream.read(_FRAME_HEADER.size)
  return 'parquet' if head.startswith(b'PAR1\x15') else 'tfrecord' if _is_frame(head) else None


def read_parquet(file: files.File, options: records.ReadOptions) -> Iterator[records.Record]:
  import pyarrow.parquet

  def chunks(stream: IO[bytes]) -> Iterable[Any]:
    table = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
    return table.iter_batches(_ROWS_AT_ONCE, use_threads=False)

  del options  # A row's size shows only once it is read, and the parser checks it then.
  return _rows(file, 'Parquet', chunks)


def read_arrow(file: files.File, options: records.ReadOptions) -> Iterator[records.Record]:
  import pyarrow.ipc

  def chunks(stream: IO[bytes]) -> Iterable[Any]:
    # `save_to_disk` writes a stream. A file is that stream between a header and an index.
    stream.seek(8 if stream.read(6) == b'ARROW1' else 0)
    for chunk in pyarrow.ipc.open_stream(stream):
      yield from (chunk.slice(at, _ROWS_AT_ONCE) for at in range(0, len(chunk), _ROWS_AT_ONCE))

  del options
  return _rows(file, 'Arrow', chunks)


def _rows(
  file: files.File, kind: str, chunks: Callable[[IO[bytes]], Iterable[Any]]
) -> Iterator[records.Record]:
  import pyarrow

  with file.open() as stream:
    try:
      rows = itertools.chain.from_iterable(chunk.to_pylist() for chunk in chunks(stream))
      for number, row in enumerate(rows, 1):
        yield records.Record(number, records.without_nested_nulls(row))
    except pyarrow.ArrowException as error:
      raise errors.UserError(f'{file.name} is not a valid {kind} file: {error}') from None


def _is_frame(head: bytes) -> bool:
  return len(head) == _FRAME_HEADER.size and _FRAME_HEADER.unpack(head)[1] == _checksum(head[:8])


def read_tfrecord(file: files.File, options: records.ReadOptions) -> Iterator[records.Record]:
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
        yield records.Record(number, _features(content))
      else:
        problem = 'the record is damaged or cut short: its checksum is wrong.'
        yield records.Record(number, records.BrokenRecordError(problem))


def _checksum(content: bytes) -> int:
  import google_crc32c

  crc = google_crc32c.value(content)
  return (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF


def _features(content: bytes) -> dict[str, Any] | records.BrokenRecordError:
  from google.protobuf import message

  try:
    example = _example_class().FromString(content)
  except message.DecodeError:
    return records.BrokenRecordError('the record is not a tf.train.Example.')
  features: dict[str, Any] = {}
  for entry in example.features.entries:
    strings = list(entry.feature.strings.values)
    value: Any = strings or list(entry.feature.ints.values) or list(entry.feature.floats.values)
    if len(strings) == 1:
      value = strings[0]
      if records.field_key(entry.name) not in fields.BESIDE_INPUT_IDS:
        with contextlib.suppress(UnicodeDecodeError):
          value = value.decode()
    features[entry.name] = value
  return features


@functools.cache
def _example_class() -> Any:
  """A message class with the wire format of tf.train.Example."""
  from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

  field: Any = descriptor_pb2.FieldDescriptorProto
  one, many = field.LABEL_OPTIONAL, field.LABEL_REPEATED
  messages = {
    'Strings': [('values', many, field.TYPE_BYTES)],
    'Floats': [('values', many, field.TYPE_FLOAT)],
    'Ints': [('values', many, field.TYPE_INT64)],
    'Feature': [('strings', one, 'Strings'), ('floats', one, 'Floats'), ('ints', one, 'Ints')],
    'Entry': [('name', one, field.TYPE_STRING), ('feature', one, 'Feature')],
    'Features': [('entries', many, 'Entry')],
    'Example': [('features', one, 'Features')],
  }
  schema = descriptor_pb2.FileDescriptorProto(name='example.proto', syntax='proto3')
  for message_name, members in messages.items():
    message = schema.message_type.add(name=message_name)
    for number, (name, label, kind) in enumerate(members, 1):
      typed = {'type_name': f'.{kind}'} if isinstance(kind, str) else {'type': kind}
      message.field.add(name=name, number=number, label=label, **typed)
  pool = descriptor_pool.DescriptorPool()
  pool.Add(schema)
  return message_factory.GetMessageClass(pool.FindMessageTypeByName('Example'))
