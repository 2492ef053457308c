"""Tiny transformers models in which no default hides a mistake. Needs torch."""

import copy

import numpy as np
import torch
import transformers


def random_model(config, seed=0, auto_class=transformers.AutoModelForCausalLM):
  """A float32 model whose every scale and bias is random, and whose values fit bfloat16."""
  fields = copy.deepcopy(config)
  model = auto_class.from_config(
    transformers.AutoConfig.for_model(fields.pop('model_type'), **fields), dtype=torch.float32
  )
  model.get_input_embeddings().padding_idx = None  # Or that one token's look-ups get no gradient.
  generator = torch.Generator().manual_seed(seed)
  for name, tensor in model.state_dict().items():
    if name.endswith('tid2eid'):  # Distinct experts for each token.
      lots = torch.rand(len(tensor), model.config.n_routed_experts, generator=generator)
      tensor.copy_(lots.topk(tensor.shape[1]).indices)
    if not tensor.is_floating_point():
      continue
    noise = torch.randn(tensor.shape, generator=generator)
    if name.endswith(('bias', 'A_log')):
      values = 0.3 * noise - 2 * name.endswith('A_log')  # A state that is slow to decay.
    elif tensor.ndim < 2:
      values = (tensor == 1).float() + 0.2 * noise
    else:
      values = noise * tensor.shape[-1] ** -0.5
    tensor.copy_(values.bfloat16())
  return model.eval()


def load(folder):
  """Fails if transformers has to make up a weight, or to leave one out."""
  model, report = transformers.AutoModelForCausalLM.from_pretrained(
    folder, dtype=torch.float32, output_loading_info=True
  )
  assert not any(report.values()), report
  return model.eval()


def are_ids(tensor):
  return tensor.dtype == torch.int64


def documents(input_ids, segment_ids):
  """Each one's row, places and tokens."""
  for row, (ids, segments) in enumerate(zip(input_ids, segment_ids, strict=True)):
    for segment in set(segments) - {0}:
      places = np.flatnonzero(segments == segment)
      yield row, places, torch.tensor(ids[places], dtype=torch.long)


def _logprobs_of(model, tokens):
  scores = model(tokens[None], use_cache=False).logits[0].log_softmax(-1)
  return scores[:-1].gather(1, tokens[1:, None])[:, 0]


@torch.no_grad()
def logprobs(model, input_ids, segment_ids):
  """As `score` gives them, [B, T-1], from each document run alone."""
  result = np.zeros((len(input_ids), input_ids.shape[1] - 1), np.float32)
  for row, places, tokens in documents(input_ids, segment_ids):
    result[row, places[:-1]] = _logprobs_of(model, tokens).numpy()
  return result


def loss(model, input_ids, segment_ids):
  """The mean cross-entropy."""
  each = [_logprobs_of(model, tokens) for *_, tokens in documents(input_ids, segment_ids)]
  return -torch.cat(each).mean()


def load_with_predictor(folder, depths):
  """A model, and its multi-token-prediction layers as transformers finds them in the folder."""
  model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
  # It looks for them only at the layer numbers of the published sizes.
  layers = model.config.num_hidden_layers
  numbered = [rf'model\.layers\.{layers + depth}\.' for depth in range(depths)]
  model._keys_to_ignore_on_load_unexpected = ['^mtp', *numbered]
  kind = 'indexed_attention' if hasattr(model.config, 'index_topk') else 'full_attention'
  model.config.num_mtp_layers, model.config.mtp_layer_types = depths, [kind] * depths
  model.config.mtp_mlp_layer_types = ['sparse'] * depths
  predictor = transformers.modeling_layers.MtpModel.from_pretrained(model).eval()
  for layer in predictor.layers:  # GLM-5's block also returns its keys, which `MtpLayer` trips on.
    layer.mtp_block.register_forward_hook(lambda _, x, y: y[0] if isinstance(y, tuple) else y)
  return model, predictor


def prediction_losses(model, predictor, input_ids, segment_ids):
  """The mean cross-entropy at each depth."""
  losses = [[] for _ in predictor.layers]
  for *_, tokens in documents(input_ids, segment_ids):
    hidden = model.model(tokens[None], use_cache=False).last_hidden_state
    for depth in range(1, min(len(losses), len(tokens) - 2) + 1):
      places = torch.arange(depth, len(tokens))[None]
      hidden = predictor.forward_layer(
        depth - 1, hidden[:, :-1], places, None, input_ids=tokens[None, depth:]
      )
      logits, targets = predictor.shared_head(hidden)[0, :-1], tokens[depth + 1 :]
      losses[depth - 1].append(torch.nn.functional.cross_entropy(logits, targets, reduction='none'))
  return [torch.cat(each).mean() for each in losses]
