"""Where a student comes from."""
