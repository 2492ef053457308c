"""The storage layer and the lease, with the real client."""

import concurrent.futures
import gc
import json
import threading

import pytest

from paxml_moe.errors import RunError, UserError
from paxml_moe.storage import Path, StorageError
from paxml_moe.storage.lease import Lease
from tests.bucket.service import Fault


@pytest.fixture(params=['path', 'file', 'gs'])
def folder(request, tmp_path, url):
  return Path.of({'path': tmp_path / 'a', 'file': f'file://{tmp_path}/a', 'gs': url}[request.param])


def test_every_place_behaves_alike(folder):
  assert (folder.exists(), folder.children(), (folder / 'x').read_text()) == (False, [], '')
  (file := folder / 'b [1]' / 'c d%20é').write('0123456789')
  (folder / 'b [1]x').write('')
  assert (file.is_file(), file.parent.is_dir(), file.size()) == (True, True, 10)
  assert (file.read_range(2, 3), file.read_range(8, 5)) == (b'234', b'89')
  with pytest.raises(FileExistsError):
    file.write('again', only_if_new=True)
  file.replace('new')
  file.parent.copy_to(folder / 'copy')
  file.parent.remove()
  assert [child.name for child in folder.children()] == ['b [1]x', 'copy']
  assert (folder / 'copy' / file.name).read_text() == 'new'


def test_a_large_file_is_written_in_parts_through_faults(bucket, url):
  content = bytes(range(256)) * 50_000
  bucket.faults = [Fault(503, times=1), Fault('cut', times=1)]
  with Path.of(f'{url}/large').open('wb') as file:
    for start in range(0, len(content), 1 << 20):
      file.write(content[start : start + (1 << 20)])
  assert bucket.read(f'{url}/large') == content


def test_a_retried_upload_leaves_no_view_of_its_buffer_to_the_collector(bucket, url):
  bucket.faults = [fault := Fault('half', 'POST', times=3)]
  gc.collect()
  gc.set_debug(gc.DEBUG_SAVEALL)
  try:
    with Path.of(f'{url}/file').open('wb') as file:
      file.write(b'0123456789')
    gc.collect()
    buffers = sum(type(one).__name__ == 'managedbuffer' for one in gc.garbage)
  finally:
    gc.set_debug(0)
    gc.garbage.clear()
  assert (fault.hits, buffers, bucket.read(f'{url}/file')) == (3, 0, b'0123456789')


@pytest.mark.parametrize('what', [429, 500, 503, 'cut', 'lost', 'half'])
def test_a_passing_fault_is_retried(bucket, url, what):
  file = Path.of(f'{url}/file')
  for call, expected in [
    (lambda: file.write('text'), None),
    (file.exists, True),
    (file.read_bytes, b'text'),
    (file.parent.children, [file]),
    (file.remove, None),
    (file.exists, False),
  ]:
    bucket.faults = [fault := Fault(what, times=2)]
    assert call() == expected
    assert fault.hits


def test_a_lasting_fault_is_never_taken_for_an_answer(bucket, url, monkeypatch):
  monkeypatch.setenv('PAXML_MOE_RETRY_SECONDS', '0.3')
  bucket.write(f'{url}/file', b'text')
  file = Path.of(f'{url}/file')
  for what, kind, words in (503, StorageError, 'has failed for'), (403, UserError, 'credentials'):
    bucket.faults = [Fault(what)]
    for call in file.exists, file.is_file, file.read_text, file.parent.children:
      with pytest.raises(kind, match=words):
        call()


def test_of_launchers_that_start_at_once_exactly_one_takes_the_lease(bucket, url, monkeypatch):
  monkeypatch.setenv('PAXML_MOE_LEASE_SECONDS', '20')
  bucket.faults = [Fault('lost', 'POST', chance=0.3), Fault('delay', chance=0.5, seconds=0.02)]
  for round_ in range(5):
    leases, gun = [Lease(Path.of(f'{url}/{round_}')) for _ in range(4)], threading.Barrier(4)
    with concurrent.futures.ThreadPoolExecutor(4) as threads:
      taken = list(threads.map(lambda one, gun=gun: (gun.wait(), one.take())[1], leases))
    assert sum(taken) == 1
    leases[taken.index(True)].release()
  assert bucket.names(url) == []


def test_a_lease_that_is_not_renewed_runs_out_and_its_holder_learns_of_it(bucket, url, monkeypatch):
  monkeypatch.setenv('PAXML_MOE_LEASE_SECONDS', '1')
  first, second = Lease(Path.of(url)), Lease(Path.of(url))
  assert first.take()
  with first._lock:  # As if its process were frozen.
    assert second.take()
  with pytest.raises(RunError, match='Another launcher has taken'):
    first.confirm()
  first.release()
  assert bucket.names(url) == ['2']
  second.release()


def test_the_lease_of_a_dead_process_on_this_host_is_taken_at_once(bucket, url, monkeypatch):
  monkeypatch.setenv('PAXML_MOE_LEASE_SECONDS', '1000000')
  assert (first := Lease(Path.of(url))).take()
  content = json.loads(bucket.read(f'{url}/1'))
  first.release()
  bucket.write(f'{url}/1', json.dumps(content | {'pid': 2**22 + 1}))
  assert (second := Lease(Path.of(url))).take()
  second.release()
