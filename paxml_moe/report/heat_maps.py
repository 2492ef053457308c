"""Maps with a row for each layer and a cell for each expert."""

import base64
import dataclasses
import struct
import zlib
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from paxml_moe.report.expert_use import ExpertUse
from paxml_moe.report.runs import RunSummary

# The colour scale of loads, in multiples of the layer's mean load.
LOAD_STOPS = (0, 1, 2, 4)
_NEUTRAL = (240, 240, 236)
_LOAD_COLORS = ((49, 104, 178), _NEUTRAL, (240, 160, 70), (170, 40, 30))
_DEAD, _ABSENT = 17, 255  # Levels of grey.


@dataclasses.dataclass(frozen=True)
class HeatMap:
  """A map of L layers of at most E experts.

  Attributes:
    values: What the cells show [L, E]. It is 0 for a dead expert, and NaN where there is no expert.
    colors: The red, green and blue [L, E, 3] of the other cells.
    describe: Gives the tooltip of a layer's row and an expert.
  """

  title: str
  note: str
  layers: list[str]
  values: np.ndarray
  colors: np.ndarray
  describe: Callable[[int, int], str]

  def cells(self) -> Iterator[tuple[int, int, str | None, str]]:
    """Each expert's row, column, colour and tooltip. A dead expert has no colour."""
    for row, expert in np.argwhere(~np.isnan(self.values)).tolist():
      color = hex_color(self.colors[row, expert]) if self.values[row, expert] else None
      text = self.describe(row, expert) if color else 'dead'
      yield row, expert, color, f'layer {self.layers[row]}, expert {expert}: {text}'

  def as_png(self) -> str:
    """A data URL with a pixel for each cell, for a page that has too many to draw one by one."""
    values = self.values[..., None]
    coarse = np.nan_to_num(self.colors) // 8 * 8  # Fewer colours compress better.
    pixels = np.select([np.isnan(values), values == 0], [_ABSENT, _DEAD], coarse).astype(np.uint8)
    header = struct.pack('>2I5B', *self.values.shape[::-1], 8, 2, 0, 0, 0)  # 8-bit RGB.
    rows = zlib.compress(b''.join(b'\0' + row.tobytes() for row in pixels))
    chunks = (
      struct.pack('>I', len(chunk) - 4) + chunk + struct.pack('>I', zlib.crc32(chunk))
      for chunk in (b'IHDR' + header, b'IDAT' + rows, b'IEND')
    )
    png = b'\x89PNG\r\n\x1a\n' + b''.join(chunks)
    return f'data:image/png;base64,{base64.b64encode(png).decode()}'


def load_colors(multiples: np.ndarray | float) -> np.ndarray:
  """The colours [..., 3] of experts whose loads are these multiples of the mean."""
  channels = zip(*_LOAD_COLORS, strict=True)
  return np.stack([np.interp(multiples, LOAD_STOPS, channel) for channel in channels], axis=-1)


def hex_color(color: np.ndarray) -> str:
  return '#' + color.astype(np.uint8).tobytes().hex()


def training_load(run: RunSummary) -> HeatMap:
  loads = np.full((len(run.loads), max(map(len, run.loads.values()))), np.nan)
  for row, load in zip(loads, run.loads.values(), strict=True):
    row[: len(load)] = load
  multiples = _in_mean_loads(loads)
  note = 'summaries of steps {} to {}'.format(*run.load_steps or ())
  colors = load_colors(multiples)
  return HeatMap(
    run.name, note, list(run.loads), multiples, colors, lambda *at: f'{multiples[at]:.2f}'
  )


def data_load(use: ExpertUse, data: int) -> HeatMap:
  multiples = _in_mean_loads(use.load[data])

  def describe(*cell: int) -> str:
    load, weight = use.load[data][cell], use.weight[data][cell]
    return f'{load:.1%} of the choices, {multiples[cell]:.2f} mean loads, mean weight {weight:.3f}'

  note = f'{use.tokens[data]:,} tokens'
  return HeatMap(use.data[data], note, use.layers, multiples, load_colors(multiples), describe)


def preferences(use: ExpertUse, data_colors: Sequence[str]) -> HeatMap:
  """Gives each expert the colour of the dataset that it serves most, as strong as its bias."""
  affinity, even = np.nan_to_num(use.affinity), 1 / len(use.data)
  strength = np.clip((affinity.max(axis=0) - even) / (1 - even), 0, 1)[..., None]
  full = np.array([list(bytes.fromhex(color[1:])) for color in data_colors])[affinity.argmax(0)]
  colors = strength * full + (1 - strength) * np.array(_NEUTRAL)

  def describe(row: int, expert: int) -> str:
    shares = sorted(zip(affinity[:, row, expert], use.data, strict=True), reverse=True)
    return ', '.join(f'{share:.0%} {name}' for share, name in shares[:3])

  return HeatMap(
    'Which data each expert prefers', '', use.layers, use.load.sum(0), colors, describe
  )


def _in_mean_loads(loads: np.ndarray) -> np.ndarray:
  means = np.nanmean(loads, axis=1, keepdims=True)
  return loads / np.where(means == 0, 1, means)
