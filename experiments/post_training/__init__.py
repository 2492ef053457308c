"""What the knobs of post-training bring to any experiment."""
