"""Which of mHC's implementations a model gets, and the fallback under the kernels' checks."""

import logging

import pytest

from paxml_moe.kernels import backend, mosaic_gpu, verify
from paxml_moe.kernels.mhc.choice import ConnectionSpec, SinkhornSpec
from paxml_moe.kernels.mhc.gates import Gates
from tests import tiny

STREAMS, SINKHORN = 'Hopper kernels for the streams', 'Hopper kernels for Sinkhorn'
NO_STREAMS, NO_SINKHORN = (
  f'XLA fallback for {part}, because the ' for part in ('the streams', 'Sinkhorn')
)
MANY = NO_STREAMS + 'kernels take at most 4 streams and 64 logits'
NO_HOPPER = 'kernels need a Hopper GPU'


@pytest.mark.parametrize(
  ('generation', 'settings', 'expected'),
  [
    (9, {}, [STREAMS, SINKHORN]),
    (9, {'MHC_MIXING': 'lite'}, [STREAMS]),
    (9, {'PLAIN_KERNELS': ['attention', 'experts', 'mhc']}, ['XLA fallback']),
    (9, {'MODEL_DIMS': 96}, [NO_STREAMS + 'kernels need a model width that 64 divides', SINKHORN]),
    (9, {'FPROP_DTYPE': 'float32'}, [NO_STREAMS + 'dtype is float32', SINKHORN]),
    (9, {'MHC_EXPANSION_RATE': 5}, [MANY, SINKHORN]),
    (9, {'MHC_EXPANSION_RATE': 9}, [MANY, NO_SINKHORN + 'kernels take at most 8 streams']),
    (10, {}, [NO_STREAMS + NO_HOPPER, NO_SINKHORN + NO_HOPPER]),
  ],
  ids=str,
)
def test_the_log_names_each_part_and_warns_of_a_fallback(
  generation, settings, expected, monkeypatch, caplog
):
  def unsupported_reason(_, dtype):
    return None if dtype == 'bfloat16' else f'the dtype is {dtype}'

  monkeypatch.setattr(mosaic_gpu, 'unsupported_reason', unsupported_reason)
  monkeypatch.setattr(mosaic_gpu, 'generation', lambda _: generation)
  sizes = {'MODEL_DIMS': 64, 'MHC_EXPANSION_RATE': 4, 'FPROP_DTYPE': 'bfloat16'}
  with backend.use(backend.Backend('gpu', 'stand-in')):
    program = tiny.program_of(**sizes | {'PLAIN_KERNELS': ['attention', 'experts']} | settings)
  with caplog.at_level(logging.INFO, 'paxml_moe'):
    program.log_kernels()
  found = [(one.message, one.levelname) for one in caplog.records if 'mhc' in one.message]
  levels = ['WARNING' if 'because' in line else 'INFO' for line in expected]
  assert found == list(zip((f'  mhc: {line}.' for line in expected), levels, strict=True))


@pytest.mark.parametrize(
  'spec',
  [ConnectionSpec('float32', Gates(2, 24, 0.5, 0.1), 8), SinkhornSpec(3, 4, 0.1)],
  ids=['streams', 'sinkhorn'],
)
def test_the_fallback_passes_the_check_of_the_kernels(spec):
  target = backend.current()
  assert verify.check('mhc', spec.case(target), target).fault is None
