"""`--mode=report`."""

from typing import Any

from paxml_moe.errors import UserError
from paxml_moe.launcher import outputs
from paxml_moe.launcher.launch import Launch
from paxml_moe.report import page, runs


def run(launch: Launch) -> list[dict[str, Any]]:
  flags = launch.flags
  places = [*flags.folders, *filter(None, [flags.input, flags.job_log_dir])]
  if bool(places) == bool(flags.exp):
    raise UserError('--mode=report takes job folders, as in --mode=report runs/*, or else --exp.')
  found = runs.find(places or [str(launch.folder_called(launch.experiment_class.__name__).path)])
  outputs.write(flags.output, page.render(found))
  print(f'Wrote {flags.output}, with {", ".join(summary.name for summary in found)}.')
  return [
    {
      'name': summary.name,
      'step': summary.steps,
      'loss': summary.last('loss'),
      'eval_loss': summary.last('eval_loss'),
      'eval_perplexity': summary.last('eval_perplexity'),
      'eval_token_accuracy': summary.last('eval_token_accuracy'),
      'dead_experts': summary.dead_experts,
      'time': summary.time,
    }
    for summary in found
  ]
