"""The real hub client, against a stand-in for the hub on the loopback address."""

import errno
import hashlib
import http.server
import json
import os
import pathlib
import subprocess
import sys
import threading

import numpy as np
import pytest
import safetensors.numpy

from paxml_moe.data import tokenizers
from paxml_moe.errors import RunError
from paxml_moe.hf.folder import ModelFolder
from tests.jobs import harness
from tests.jobs.harness import launch

FIRST, SECOND = 'a' * 40, 'b' * 40
_PRINT_EOS = """
from paxml_moe.data import tokenizers
from paxml_moe.errors import RunError, UserError
try:
  print(tokenizers.load('owner/model').eos_id)
except RunError as error:
  print(error)
except UserError as error:
  print('Mistake:', error)
"""


class Hub(http.server.BaseHTTPRequestHandler):
  """Its main branch moves on after the first download."""

  def do_HEAD(self):
    hub, (revision, _, name) = self.server, self.path.partition('/resolve/')[2].partition('/')
    has_moved = hub.moves and any(method == 'GET' for method, *_ in hub.requests)
    revision = revision if revision != 'main' else SECOND if has_moved else FIRST
    if name:  # The client also asks for lists of its own.
      hub.requests.append((self.command, revision, name))
    if hub.is_down:
      return  # The connection closes with no answer.
    if self.path.startswith('/xet'):
      self.answer_for_xet()
      return
    content, status = hub.files.get(name, b''), 200 if name in hub.files else 404
    if name == 'tokenizer_config.json' and hub.failures:
      status = hub.failures.pop()
    self.send_response(status)
    self.send_header('X-Repo-Commit', revision)
    self.send_header('ETag', hashlib.sha1(content).hexdigest())
    self.send_header('Content-Length', len(content))
    if name in hub.in_xet:
      self.send_header('X-Xet-Hash', 'c' * 64)
      self.send_header('X-Xet-Refresh-Route', f'http://{self.headers["Host"]}/xet/token')
    if status == 404 and hub.explains:
      self.send_header('X-Error-Code', 'EntryNotFound')
    self.end_headers()
    self.wfile.write(content * (self.command == 'GET'))

  do_GET = do_HEAD

  def answer_for_xet(self):
    """Gives a token and fails the transfer. The file is then served in the plain way."""
    address = f'http://{self.headers["Host"]}/xet'
    self.send_response(200 if self.path == '/xet/token' else 400)
    self.send_header('X-Xet-Cas-Url', address)
    self.send_header('X-Xet-Access-Token', 'token')
    self.send_header('X-Xet-Token-Expiration', 2**32)
    self.send_header('Content-Length', 0)
    self.end_headers()
    if self.path != '/xet/token' and self.server.xet_recovers:
      self.server.in_xet.clear()

  def log_message(self, *_):
    pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
  with http.server.ThreadingHTTPServer(('127.0.0.1', 0), Hub) as server:
    server.requests, server.failures, server.moves, server.explains = [], [], True, True
    server.is_down, server.in_xet, server.xet_recovers = False, [], False
    settings = json.dumps({'eos_token': '<unk>'}).encode()  # Without these, it would be </s>.
    definition = tokenizers.load('bytes').as_huggingface()[0].encode()
    server.files = {'tokenizer.json': definition, 'tokenizer_config.json': settings}
    monkeypatch.setenv('HF_ENDPOINT', f'http://127.0.0.1:{server.server_port}')
    monkeypatch.setenv('HF_HOME', str(tmp_path / 'home'))
    for name in ('HF_HUB_OFFLINE', 'HF_HUB_DISABLE_XET'):
      monkeypatch.delenv(name, raising=False)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield server
    server.shutdown()


def eos_id():
  return subprocess.check_output([sys.executable, '-c', _PRINT_EOS], text=True).strip()


def test_a_passing_fault_is_retried_and_every_file_is_of_one_revision(hub):
  hub.failures = [503, 429]
  assert eos_id() == '2'
  assert not hub.failures
  assert {revision for _, revision, _ in hub.requests} == {FIRST}


def test_a_mirror_may_answer_for_a_missing_file_with_a_bare_404(hub):
  hub.explains = False
  assert eos_id() == '2'


def test_a_lasting_fault_is_not_taken_for_a_missing_file(hub, monkeypatch):
  monkeypatch.setenv('PAXML_MOE_RETRY_SECONDS', '0.5')
  hub.failures = [503] * 1000
  assert eos_id().startswith('The hub, for owner/model, has failed for')


def test_a_transfer_that_fails_in_xet_is_retried_and_is_not_the_users_mistake(hub, monkeypatch):
  monkeypatch.setenv('PAXML_MOE_RETRY_SECONDS', '1')
  hub.in_xet = ['tokenizer.json']
  said = eos_id()
  assert said.startswith('The hub, for owner/model, has failed for') and '400' in said
  monkeypatch.delenv('PAXML_MOE_RETRY_SECONDS')
  hub.xet_recovers = True
  assert eos_id() == '2' and not hub.in_xet


@pytest.mark.parametrize(
  'error',
  [
    OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)),
    RuntimeError(f'Data processing error: {os.strerror(errno.ENOSPC)} (os error 28)'),
  ],
)
def test_a_full_disk_is_named_and_not_retried(error, monkeypatch):
  errors = [AssertionError('It tried again.'), error]

  def fail(*_, **__):
    raise errors.pop()

  monkeypatch.setenv('PAXML_MOE_RETRY_SECONDS', '1')
  monkeypatch.setattr('huggingface_hub.hf_hub_download', fail)
  monkeypatch.setattr('paxml_moe.storage.hub._revisions', {'owner/full': FIRST})
  with pytest.raises(RunError, match=f'model.safetensors .*{os.strerror(errno.ENOSPC)}'):
    ModelFolder('owner/full').find('model.safetensors')


def test_without_a_hub_a_missing_folder_is_reported_and_a_cached_model_loads(hub):
  hub.is_down = True
  said = eos_id()  # Had the client's own retries run, the error would be the client's.
  assert said.startswith('Mistake:') and 'cannot be reached' in said
  hub.is_down = False
  assert eos_id() == '2'
  hub.is_down = True
  assert eos_id() == '2'


_SMALL_FILES = """
from paxml_moe.experiments.huggingface.experiment import HuggingFace
from paxml_moe.hf import export, export_folder, transfer
import jax

transfer._BLOCK_BYTES = 1100
export.Export.write.__defaults__ = (None, 8000)
put = export_folder.ExportFolder._put

def note(folder, file, pieces):
  if file.endswith('.safetensors'):
    print('Process', jax.process_index(), 'writes', file)
  put(folder, file, pieces)

export_folder.ExportFolder._put = note

class Small(HuggingFace):
  pass
"""


def tensors_in(folder):
  files = pathlib.Path(folder).glob('*.safetensors')
  return {name: one for file in files for name, one in safetensors.numpy.load_file(file).items()}


@pytest.mark.slow
def test_each_of_two_processes_downloads_and_writes_its_own_share(hub, start, start_two):
  launch('job', f'--exp={harness.HERE}/tiny.py:Exportable', '--mode=export', '--output=whole')
  pathlib.Path('small.py').write_text(_SMALL_FILES)
  export = ('--exp=small.py:Small', '--mode=export', '--fdl.TOKENIZER=None')
  split = start(harness.arguments('job', *export, '--output=split', HF_MODEL='whole')).ended()
  assert split.status == 0, split.err
  hub.files = {file.name: file.read_bytes() for file in pathlib.Path('split').iterdir()}
  hub.moves, shards = False, sorted(name for name in hub.files if name.endswith('.safetensors'))

  homes = [{'HF_HOME': os.path.abspath(name)} for name in 'ab']
  mesh = {'ICI_MESH_SHAPE': {'fsdp': 2, 'expert': 2}, 'HF_MODEL': 'owner/model'}
  pod = start_two('job', *export, '--cpu_devices=2', '--output=again', variables=homes, **mesh)
  for index, ended in enumerate([process.ended() for process in pod]):
    assert ended.status == 0, ended.err
    cached = pathlib.Path('ab'[index]).rglob('snapshots/*/*.safetensors')
    downloaded = sorted(file.name for file in cached)
    written = [line.split()[-1] for line in ended.out.splitlines() if ' writes ' in line]
    assert downloaded == written == shards[index::2] != []
  np.testing.assert_equal(tensors_in('again'), tensors_in('whole'))
