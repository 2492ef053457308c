"""How weights learn: the learner, its optimizers and its schedules."""
