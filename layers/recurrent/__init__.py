"""Mixers whose state is one matrix for each head, at any sequence length."""
