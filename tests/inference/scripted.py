"""Replaces a sampler's model with a script."""

import numpy as np

from paxml_moe.inference.decode_loop import Tokens
from paxml_moe.inference.engine import Sample
from paxml_moe.inference.sampling import Sampler


def script(monkeypatch, reply_to):
  """Samples grow by one id of `reply_to(request)` at a time. Returns the list of all samples."""
  samples = []

  def stream(_, weights, requests):
    for index, request in enumerate(requests):
      samples.append(sample := Sample(index, 0, [Tokens(request.ids, None, None, None)]))
      for count, token in enumerate(ids := reply_to(request)[: request.max_tokens], 1):
        if isinstance(token, BaseException):
          raise token
        sample.parts.append(Tokens(np.array([token]), None, None, None))
        sample.is_done = count == len(ids)
        yield sample
        if sample.is_done:
          break

  monkeypatch.setattr(Sampler, 'stream', stream)
  return samples
