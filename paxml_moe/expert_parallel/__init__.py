"""All that crosses devices in an MoE layer: tokens, their overflow, and the experts' weights."""
