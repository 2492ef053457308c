"""Runs MaxText's own compile command, in its environment, and keeps what it compiled.

python maxtext_side.py SETTING=VALUE ... --json=FILE
"""

import json
import pathlib
import sys

import maxtext
from maxtext.trainers.pre_train import train_compile

if __name__ == '__main__':
  *settings, flag = sys.argv[1:]
  result = pathlib.Path(flag.removeprefix('--json='))
  compile_step = train_compile.jit_and_compile

  def compile_and_keep(*args: object) -> object:
    compiled = compile_step(*args)
    memory, hlo = compiled.memory_analysis(), result.with_suffix('.hlo.txt')
    hlo.write_text(compiled.as_text())
    figures = {
      'peak_hbm_bytes': memory.peak_memory_in_bytes,
      'state_bytes_per_device': memory.alias_size_in_bytes,
      'hlo': str(hlo),
    }
    result.write_text(json.dumps(figures))
    return compiled

  train_compile.jit_and_compile = compile_and_keep
  defaults = pathlib.Path(maxtext.__path__[0], 'configs', 'base.yml')
  train_compile.main(['train_compile', str(defaults), *settings])
