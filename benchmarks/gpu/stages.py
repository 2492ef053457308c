"""The benchmark's stages, in their order, with each one's command and time limit."""

import argparse
import dataclasses
import json
import math
import pathlib
import sys
from collections.abc import Callable, Sequence
from typing import Any

from benchmarks.gpu import machine, workloads
from benchmarks.gpu.runner import BadResult, Stage
from paxml_moe.errors import check_choice

# Together these cover every kind of layer and every sorted dispatch. A dry run on a CPU takes only
# the first.
SWEPT = (
  'Qwen3CustomMoe30B',
  'DeepSeekV4Flash',
  'Qwen3Next80B',
  'Nemotron3Super120B',
  'KimiLinear48B',
  'DeepSeekCustomMhc',
  'Gemma4Moe26B',
  'Glm52Sparse',
  'Qwen38FlashNext',
  'Llama4Explicit16EZero1',
  'DeepSeekV2Lite',
  'Olmoe7B',
  'GptOss120B',
)
KERNEL_STAGES = ('kernels-experts', 'kernels-attention', 'kernels-recurrence')
DECODE_STAGES, GRPO_STAGES = (
  tuple(f'{kind}-{model}' for model in workloads.CONFIGS) for kind in ('decode', 'grpo')
)
ALL = 'all'
_DEFAULT_CHOICE = ('selfcheck', 'sweep', 'quickstart', *workloads.CONFIGS)
# Time limits, by the last word of a stage's name, so that one that hangs leaves time for others.
_LIMIT_SECONDS = {
  'selfcheck': 120,
  'sweep': 180,
  'quickstart': 120,
  'ours': 180,
  **dict.fromkeys(workloads.SHARDED_SIDES, 300),
  'transformers': 60,
  'compiled': 180,
  'experts': 360,
  'attention': 180,
  'recurrence': 180,
  **dict.fromkeys(workloads.CONFIGS, 540),
}
_DEADLINE_SECONDS = 570  # Leaves the tables time to be printed within ten minutes.
_SHARDED_SECONDS = 900  # What several GPUs add to that.
_TOY_PATIENCE = 4  # Multiplies the time limits in a dry run, which may have only two busy cores.
_TOY_STEPS = 20


def choose(stages: Sequence[Stage], words: Sequence[str]) -> list[str]:
  """A word is a stage's name, that name without its last part, or `ALL`."""
  called = {s.name: {s.name, s.name.rpartition('-')[0] or s.name, ALL} for s in stages}
  for word in words:
    check_choice('stage', word, set().union(*called.values()))
  return [name for name, names in called.items() if not names.isdisjoint(words or _DEFAULT_CHOICE)]


def deadline_seconds(flags: argparse.Namespace) -> float:
  if ALL in flags.stages:
    return flags.deadline or math.inf
  seconds = _DEADLINE_SECONDS + _SHARDED_SECONDS * (flags.gpus > 1)
  return flags.deadline or seconds * (_TOY_PATIENCE if flags.toy else 1)


def all_stages(flags: argparse.Namespace, scratch: pathlib.Path) -> list[Stage]:
  def stage(name: str, summarize: Callable[[Any], str], *command: object) -> Stage:
    limit = _LIMIT_SECONDS[name.rpartition('-')[2]] * (_TOY_PATIENCE if flags.toy else 1)
    return Stage(name, list(map(str, command)), flags.limit or limit, summarize)

  def on_all_gpus(one: Stage) -> Stage:
    command = [*one.command, *[f'--cpu_devices={flags.gpus}'] * (flags.toy and flags.gpus > 1)]
    variables = machine.with_devices(flags.gpus, flags.toy)
    return dataclasses.replace(one, command=command, environment=variables)

  def our_step(name: str, settings: pathlib.Path, *more: str) -> Stage:
    profiled = name.removesuffix('-ours')
    profile = [f'--profile={flags.output / f"{profiled}-profile"}'] * flags.profile
    return stage(
      name, summarize_step, *module, 'benchmarks.gpu.our_step', settings, *more, *profile
    )

  launcher, module = (sys.executable, 'main.py'), (sys.executable, '-m')
  quickstart = ['--exp=Quickstart', '--mode=train', f'--job_log_dir={scratch / "quickstart"}']
  quickstart += [f'--fdl.NUM_TRAIN_STEPS={_TOY_STEPS}'] if flags.toy else []
  swept = SWEPT[:1] if flags.toy else SWEPT
  stages = [
    on_all_gpus(stage('selfcheck', summarize_checks, *launcher, '--mode=selfcheck')),
    stage('sweep', summarize_checks, *module, 'benchmarks.gpu.device_sweep', *swept),
    stage('quickstart', summarize_training, *launcher, *quickstart, '--noenable_summary_writer'),
  ]
  for workload in workloads.WORKLOADS:
    name = workload.name
    settings = workloads.write_settings(scratch, workload, flags.toy, flags.rows, flags.remat)
    theirs = [flags.transformers_python, '-m', 'benchmarks.gpu.their_step', settings]
    theirs += [f'--device={"cpu" if flags.toy else "cuda"}']
    stages.append(our_step(f'{name}-ours', settings))
    stages.append(stage(f'{name}-transformers', summarize_step, *theirs))
    stages.append(stage(f'{name}-compiled', summarize_step, *theirs, '--compile'))
  # These come after all the steps on one GPU, so that a collective that hangs costs none of those.
  for workload in workloads.WORKLOADS if flags.gpus > 1 else ():
    rows = flags.rows * flags.gpus
    settings = workloads.write_settings(scratch, workload, flags.toy, rows, flags.remat)
    for side in workloads.SHARDED_SIDES:
      mesh = f'--mesh={json.dumps(workloads.mesh_of(side, flags.gpus))}'
      stages.append(on_all_gpus(our_step(f'{workload.name}-{side}', settings, mesh)))
  for name in KERNEL_STAGES:
    alone = [*module, 'benchmarks.gpu.kernels', name.rpartition('-')[2], *['--toy'] * flags.toy]
    stages.append(stage(name, summarize_cases, *alone))
  for name in (*DECODE_STAGES, *GRPO_STAGES):
    sampling = [*module, 'benchmarks.generation', *name.split('-'), *['--toy'] * flags.toy]
    stages.append(stage(name, summarize_cases, *sampling))
  return stages


def summarize_checks(checks: list[dict[str, Any]]) -> str:
  held = sum(bool(check['passed']) for check in checks)
  not_run = sum(check['passed'] is None for check in checks)
  words = f'{held} of {len(checks)} checks hold' + (f', {not_run} not run' if not_run else '')
  if not held or held + not_run < len(checks):
    raise BadResult(words)
  return words


def summarize_training(trained: dict[str, Any]) -> str:
  if trained['eval_loss'] is None:  # The launcher writes a NaN or infinite loss as null.
    raise BadResult('no finite held-out loss')
  return f'held-out loss {trained["eval_loss"]:.3f} after {trained["step"]} steps'


def summarize_step(step: dict[str, Any]) -> str:
  _refuse_fallbacks(step)
  estimate = step.get('estimated_step_seconds')
  return f'{step["step_seconds"]:.4g} s a step' + (
    f', estimated {estimate:.3g}' if estimate else ''
  )


def summarize_cases(cases: list[dict[str, Any]]) -> str:
  for case in cases:
    _refuse_fallbacks(case)
  return f'{len(cases)} timed'


def _refuse_fallbacks(timed: dict[str, Any]) -> None:
  if timed.get('fallbacks'):
    raise BadResult(f'it timed a fallback: {timed["fallbacks"][0]}')
