"""The check, before a run's first step, that the devices exchange data rightly and fast."""
