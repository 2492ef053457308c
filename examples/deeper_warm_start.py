"""Goes on from a finished Quickstart run, with one more layer on top."""

from paxml_moe import experiment_registry
from paxml_moe.experiments.quickstart import Quickstart


@experiment_registry.register
class OneLayerDeeper(Quickstart):
  INIT_FROM = 'runs/Quickstart'
  NUM_LAYERS = 5
  INIT_ALLOW_MISSING = ['layers.4.*']

  def mini(self) -> dict:
    return super().mini() | {'NUM_LAYERS': 5}
