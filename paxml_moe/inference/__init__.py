"""Using a model: log-probabilities of given tokens, and samples."""
