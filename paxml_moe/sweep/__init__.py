"""The regression sweep: the same checks for every experiment, with no test code of its own."""
