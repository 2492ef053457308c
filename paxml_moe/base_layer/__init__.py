"""All that a layer's author needs."""

from paxml_moe.base_layer.foreign import takes_context
from paxml_moe.base_layer.layer import Layer
from paxml_moe.base_layer.variables import (
  AUX_LOSSES,
  CACHE,
  COLLECTIONS,
  FACTS,
  FORCED_ROUTES,
  GRADIENT_SINKS,
  PARAMS,
  ROUTES,
  SUMMARIES,
  UPDATE_SIGNALS,
  AuxLoss,
  Flops,
  RouteSpec,
  Stacked,
)
from paxml_moe.context import Context
from paxml_moe.templates import Template, model_setting, run_setting, template

__all__ = [
  'AUX_LOSSES',
  'AuxLoss',
  'CACHE',
  'COLLECTIONS',
  'Context',
  'FACTS',
  'FORCED_ROUTES',
  'Flops',
  'GRADIENT_SINKS',
  'Layer',
  'PARAMS',
  'ROUTES',
  'RouteSpec',
  'SUMMARIES',
  'Stacked',
  'Template',
  'UPDATE_SIGNALS',
  'model_setting',
  'run_setting',
  'takes_context',
  'template',
]
