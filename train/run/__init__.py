"""One training run: its data, its steps and its checkpoints."""
