import pytest

from paxml_moe.kernels import backend, mosaic_gpu, verify


@pytest.fixture
def hopper(monkeypatch):
  """The back end of this host's Hopper GPU, or else of Mosaic GPU's interpreter."""
  if (own := backend.current()).name == 'gpu':
    return own
  monkeypatch.setattr(mosaic_gpu, 'obstacle', lambda *_: None)
  monkeypatch.setattr(mosaic_gpu, 'generation', lambda _: mosaic_gpu.HOPPER)
  monkeypatch.setattr(verify, '_HANG_SECONDS', 1200)
  return backend.Backend('gpu', 'interpreted Hopper', interpret=True)
