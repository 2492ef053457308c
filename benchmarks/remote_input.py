"""Measures how fast one host reads shuffled, tokenized documents from a distant bucket.

  python scripts/loopback_only.py python -m benchmarks.remote_input

The real gs:// client asks a server in another process, which waits before each answer. No document
is cached, or read twice. The index is copied unless it is too large, so both ways are measured.
Times are by the clock.
"""

import argparse
import asyncio
import itertools
import multiprocessing
import os
import pathlib
import socket
import tempfile
import time
from collections.abc import Iterable
from typing import Any

import numpy as np
from aiohttp import web

from paxml_moe.data import batch, inputs, sources
from paxml_moe.data.sources import read_ahead

LIMITS = batch.ModelLimits(vocab_size=50_000)
_WARM_UP_BATCHES = 3


class Documents(sources.StreamSource):
  """Of uneven lengths, about 700 tokens on average."""

  def __init__(self, count: int) -> None:
    self._count = count

  def read(self, seed: int | None) -> Iterable[Any]:
    rng = np.random.default_rng(0)
    for length in rng.lognormal(6.05, 1, self._count).astype(int) + 2:
      yield {'input_ids': rng.integers(LIMITS.vocab_size, size=length)}


def serve(listener: socket.socket, folder: pathlib.Path, seconds: float) -> None:
  """As much of Cloud Storage's JSON interface as a reader needs."""
  files = {f'tokens/{file.name}': file.read_bytes() for file in folder.iterdir()}

  def facts(name: str) -> dict[str, Any]:
    return {'kind': 'storage#object', 'name': name, 'bucket': 'bucket', 'size': len(files[name])}

  async def answer(request: web.BaseRequest) -> web.Response:
    await asyncio.sleep(seconds)
    if not (name := request.path.partition('/o/')[2]):
      found = [facts(name) for name in files if name.startswith(request.query.get('prefix', ''))]
      return web.json_response({'kind': 'storage#objects', 'items': found})
    if name not in files:
      return web.Response(status=404)
    if request.query.get('alt') != 'media':
      return web.json_response(facts(name))
    return web.Response(body=files[name][request.http_range])

  async def run() -> None:
    server = await asyncio.get_running_loop().create_server(web.Server(answer), sock=listener)
    await server.serve_forever()

  asyncio.run(run())


def tokens_per_second(data: str, flags: argparse.Namespace) -> float:
  packed = inputs.PackedInput(data=data, batch_size=flags.rows, seq_len=flags.seq_len)
  reader = packed.open(LIMITS)
  for _ in range(_WARM_UP_BATCHES):
    next(reader)
  began = time.perf_counter()
  timed = itertools.islice(reader, flags.tokens // (flags.rows * flags.seq_len))
  return sum(int(one.weights.sum()) for one in timed) / (time.perf_counter() - began)


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument('--milliseconds', type=float, default=30, help='before each answer')
  parser.add_argument('--documents', type=int, default=200_000)
  parser.add_argument('--tokens', type=int, default=20_000_000, help='how many are timed')
  parser.add_argument('--rows', type=int, default=16)
  parser.add_argument('--seq_len', type=int, default=8192)
  flags = parser.parse_args()
  with tempfile.TemporaryDirectory() as home, socket.create_server(('127.0.0.1', 0)) as listener:
    os.environ['PAXML_MOE_CACHE'] = home
    os.environ['STORAGE_EMULATOR_HOST'] = f'http://127.0.0.1:{listener.getsockname()[1]}'
    source = inputs.PackedInput(data=Documents(flags.documents), batch_size=1, seq_len=8)
    manifest = inputs.tokenize_corpus(source, str(folder := pathlib.Path(home, 'tokens')))
    print(f'{manifest["documents"]:,} documents, {manifest["tokens"]:,} tokens')
    given = (listener, folder, flags.milliseconds / 1000)
    multiprocessing.get_context('spawn').Process(target=serve, args=given, daemon=True).start()
    print(f'From the disk: {tokens_per_second(str(folder), flags):,.0f} tokens/s')
    share = (folder / 'documents.bin').stat().st_size / manifest['bytes']
    rate = tokens_per_second('gs://bucket/tokens', flags)
    print(f'From the bucket, with a copy of the index ({share:.1%} of it): {rate:,.0f} tokens/s')
    read_ahead._LARGEST_COPY = 0
    print(f'With no copy: {tokens_per_second("gs://bucket/tokens", flags):,.0f} tokens/s')


if __name__ == '__main__':
  main()
