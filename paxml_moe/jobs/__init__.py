"""The job folder: its checkpoints, its records, and the rules for going on in it."""
