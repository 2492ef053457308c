"""What a job folder in the bucket holds."""

import pathlib
import re
import tempfile

_EXPECTED = re.compile(
  r'(experiment|facts|launch|launches)\.json|(layer_)?metrics(\.\d+)?\.jsonl'
  r'|(model_params|config_changes)\.txt|summaries/train/.*'
)


def download(bucket, url):
  folder = pathlib.Path(tempfile.mkdtemp(dir='.'))
  for name in bucket.names(url):
    if not name.endswith(('/', '_$folder$')):
      (folder / name).parent.mkdir(parents=True, exist_ok=True)
      (folder / name).write_bytes(bucket.read(f'{url}/{name}'))
  return folder


def strays(bucket, url, steps):
  """The objects that are no file of a job, and no part of the finished checkpoints of `steps`."""
  names, kept = bucket.names(url), tuple(f'checkpoints/checkpoint_{step:08d}/' for step in steps)
  assert all(f'{folder}commit_success.txt' in names for folder in kept)
  return [name for name in names if not (_EXPECTED.fullmatch(name) or name.startswith(kept))]
