"""Makes the virtual environment of `make setup`, with the extras that suit this host.

python3 -m scripts.install .venv
"""

import pathlib
import platform
import subprocess
import sys

from paxml_moe import host


def pip_install(environment: pathlib.Path, *arguments: str, quiet: bool = False) -> bool:
  """Whether it worked. With `quiet`, a failure prints nothing."""
  # constraints.txt pins the versions for Python 3.11. A newer Python takes the newest JAX.
  pins = ['-c', 'constraints.txt'] if sys.version_info < (3, 12) else []
  command = [environment / 'bin' / 'python', '-m', 'pip', 'install', '--quiet', *pins, *arguments]
  return subprocess.run(command, capture_output=quiet).returncode == 0


def install_tpu_extra(environment: pathlib.Path) -> None:
  """A host with TPUs needs libtpu. Any other only uses it to compile for them."""
  if (sys.platform, platform.machine()) != ('linux', 'x86_64') and not host.has_tpu():
    return
  if pip_install(environment, '--editable', '.[tpu]', quiet=not host.has_tpu()):
    return
  if host.has_tpu():
    sys.exit('This host has TPUs, but the tpu extra (libtpu) could not be installed.')
  print('The tpu extra (libtpu) could not be installed, so TPU steps are lowered, not compiled.')


def main(environment: pathlib.Path) -> None:
  subprocess.run([sys.executable, '-m', 'venv', environment], check=True)
  extras = 'dev,cuda' if host.has_gpu() else 'dev'
  for arguments in (['--upgrade', 'pip'], ['--editable', f'.[{extras}]']):
    if not pip_install(environment, *arguments):
      sys.exit(1)
  install_tpu_extra(environment)


if __name__ == '__main__':
  main(pathlib.Path(sys.argv[1]))
