"""Fields say whether they are part of a model."""

import fiddle as fdl
import pytest
from flax import linen as nn

from paxml_moe.base_layer import Layer, model_setting, run_setting
from paxml_moe.config.identity import model_identity
from paxml_moe.errors import UserError
from paxml_moe.hf.export import Export
from paxml_moe.layers import normalization
from paxml_moe.layers.block import Block
from paxml_moe.layers.recurrent.gated_delta_net import GatedDeltaNet
from tests import tiny
from tests.experiments.harness import job_of


class Mixer(Layer):
  chunk_size: int = 1
  tile: int = run_setting(default=1)
  gate_init: int = 1


class WiderMixer(Mixer):
  tile: int = 2


class FixedMixer(Mixer):
  tile: int = model_setting(default=1)


@pytest.mark.parametrize(
  ('mixer', 'field', 'matters'),
  [
    (Mixer, 'chunk_size', True),
    (Mixer, 'tile', False),
    (Mixer, 'gate_init', True),
    (nn.Dense, 'kernel_init', False),
    (nn.Dense, 'features', True),
    (FixedMixer, 'tile', True),
    (WiderMixer, 'tile', False),
    (GatedDeltaNet, 'chunk_size', False),
  ],
)
def test_a_field_is_part_of_the_model_unless_it_says_otherwise(mixer, field, matters):
  one, other = (fdl.Config(Block, fdl.Config(mixer, **{field: size})) for size in (4, 8))
  assert (model_identity(one) != model_identity(other)) == matters


def test_a_users_class_is_not_exported_as_ours_of_the_same_name(tmp_path):
  class Altered(tiny.Tiny):
    def norm(self):
      return fdl.Config(RmsNorm, epsilon=self.NORM_EPSILON)

  Export(job_of(tiny.Tiny, DROPOUT=0.1), str(tmp_path))
  with pytest.raises(UserError, match="a user's own -> built in"):
    Export(job_of(Altered), str(tmp_path))


class RmsNorm(normalization.RmsNorm):
  def __call__(self, x):
    return 2 * super().__call__(x)
