"""The client for gs://: gcsfs with our retry policy. Orbax uses it too, through fsspec."""

import functools
import inspect
import os
from http import HTTPStatus
from typing import Any

from paxml_moe.errors import one_line
from paxml_moe.storage import retries

PROTOCOLS = ('gs', 'gcs')


@functools.cache
def register() -> None:
  """Registers our client for gs://, unless the user has registered a file system for it."""
  import fsspec

  # A cached listing would hide what other hosts write. An emulator is given no credentials.
  defaults = {'use_listings_cache': False, **({'token': 'anon'} if _follow_emulator() else {})}
  if (base := fsspec.get_filesystem_class('gs')).__module__.startswith('gcsfs'):
    client = _with_retries(base, defaults)
    for protocol in PROTOCOLS:
      fsspec.register_implementation(protocol, client, clobber=True)


def _follow_emulator() -> bool:
  """Points TensorStore and gcsfs at any emulator. Returns whether there is one."""
  address = os.environ.get('STORAGE_EMULATOR_HOST', '')
  if is_emulated := address not in ('', 'default'):
    for name, value in {
      'TENSORSTORE_GCS_HTTP_URL': address if '://' in address else f'http://{address}',
      'TENSORSTORE_GCS_BACKEND': 'gcs',
      'GOOGLE_AUTH_TOKEN_FOR_TESTING': 'none',
      'GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT': 'false',
    }.items():
      os.environ.setdefault(name, value)
  return is_emulated


def _with_retries(base: Any, defaults: dict[str, Any]) -> type:
  import fsspec.asyn
  import gcsfs.retry
  import google.auth.exceptions as auth_errors
  import tenacity

  # Strip gcsfs's retry decorator, which gives up after six tries and logs a traceback.
  request_once = inspect.unwrap(base._request)

  def is_transient(error: BaseException) -> bool:
    if isinstance(refresh := error.__cause__, auth_errors.RefreshError):
      # gcsfs reports any failure to get a token as a 401, and would retry revoked credentials.
      return refresh.retryable or isinstance(refresh.__cause__, auth_errors.TransportError)
    is_unanswered = isinstance(error, TimeoutError | ConnectionError | auth_errors.TransportError)
    return is_unanswered or (gcsfs.retry.is_retriable(error) and not is_unauthorized(error))

  def is_unauthorized(error: BaseException) -> bool:
    return isinstance(error, gcsfs.retry.HttpError) and error.code == HTTPStatus.UNAUTHORIZED

  class Gcs(base):
    def __init__(self, *args: Any, **options: Any) -> None:
      super().__init__(*args, **(defaults | options))
      # Fetch a token now. If the first request used gRPC, it would report revoked credentials as
      # an outage.
      if not self.asynchronous:
        fsspec.asyn.sync(self.loop, self._with_retries, Gcs._get_token)

    async def _get_token(self) -> None:
      self.credentials.maybe_refresh()

    def call(self, *args: Any, **options: Any) -> Any:
      # An upload sends a view of a BytesIO, which a failed request would leave in a reference
      # cycle. Python 3.12.0 and 3.12.1 crash when they collect one.
      if isinstance(options.get('data'), memoryview):
        options['data'] = bytes(options['data'])
      return super().call(*args, **options)

    async def _request(self, *args: Any, **options: Any) -> Any:
      return await self._with_retries(request_once, *args, **options)

    async def _with_retries(self, request: Any, /, *args: Any, **options: Any) -> Any:
      try:
        try:
          return await request(self, *args, **options)
        except Exception as error:  # The first try skips tenacity, which is slow to set up.
          if is_unauthorized(error) and self.credentials.credentials:
            self.credentials.credentials.token = None  # Makes the next try fetch a new token.
          elif not is_transient(error):
            raise
        again = tenacity.AsyncRetrying(**retries.policy('Cloud Storage', is_transient))
        return await again(request, self, *args, **options)
      except (FileNotFoundError, FileExistsError):
        raise
      except (OSError, gcsfs.retry.HttpError, gcsfs.retry.NonRetryableError) as error:
        # Replace the error: on seeing "Forbidden" in the original's text, gcsfs would fall back to
        # a request that needs other permissions.
        raise retries.RefusedError(f'{one_line(error)}.{_advice()}') from None

  return Gcs


def _advice() -> str:
  is_kept_off = os.environ.get('NO_GCE_CHECK') == 'true'
  return ' Cloud Storage refused the request. Check the credentials.' + is_kept_off * (
    " To use a Google Cloud machine's own service account, set NO_GCE_CHECK=false."
  )
