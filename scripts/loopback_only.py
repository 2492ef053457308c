"""Runs a command in a network namespace that has only the loopback address.

Where the system allows no such namespace, it says so and exits with 77.
"""

import fcntl
import os
import shutil
import socket
import struct
import subprocess
import sys

_INSIDE = 'PAXML_MOE_LOOPBACK_ONLY'
_UNSHARE = ['unshare', '--map-root-user', '--net']
_SET_FLAGS, _UP = 0x8914, 1


def main(command: list[str]) -> None:
  if os.environ.get(_INSIDE):
    with socket.socket() as any_socket:
      fcntl.ioctl(any_socket, _SET_FLAGS, struct.pack('16sH14x', b'lo', _UP))
    kept = {name: text for name, text in os.environ.items() if not name.lower().endswith('_proxy')}
    os.execvpe(command[0], command, kept)
  if not shutil.which('unshare') or subprocess.run([*_UNSHARE, 'true'], check=False).returncode:
    print(f'Not run, because this system allows no network namespace: {" ".join(command)}')
    sys.exit(77)
  again = [*_UNSHARE, sys.executable, __file__, *command]
  os.execvpe(again[0], again, os.environ | {_INSIDE: '1'})


if __name__ == '__main__':
  main(sys.argv[1:])
