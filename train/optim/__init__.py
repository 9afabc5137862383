"""The optimisers, and the schedules of their learning rate."""
