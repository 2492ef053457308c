"""Training: the step, the loop, and what they save and report."""
