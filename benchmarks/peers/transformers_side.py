"""Trains with transformers, in its environment: a step for each line read, whose time it prints.

python transformers_side.py CONFIG.json TOKENS.jsonl ROWS
"""

import itertools
import json
import pathlib
import sys
import time

import torch
import transformers

if __name__ == '__main__':
  config_file, tokens_file, rows = sys.argv[1:]
  config = transformers.AutoConfig.for_model(**json.loads(pathlib.Path(config_file).read_text()))
  options = {'experts_implementation': 'grouped_mm'} if 'moe' in config.model_type else {}
  torch.manual_seed(0)
  model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32, **options)
  optimizer = torch.optim.AdamW(
    model.train().parameters(), 3e-4, betas=(0.9, 0.95), weight_decay=0.1, fused=True
  )
  lines = pathlib.Path(tokens_file).read_text().splitlines()
  batches = torch.tensor([json.loads(line)['input_ids'] for line in lines]).split(int(rows))
  for _, ids in zip(sys.stdin, itertools.cycle(batches), strict=False):
    start = time.perf_counter()
    logits = model(ids[:, :-1], use_cache=False).logits
    torch.nn.functional.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten()).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    print(time.perf_counter() - start, flush=True)
