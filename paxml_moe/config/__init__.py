"""From an experiment class and the command line to one checked config."""
