"""A grid of runs from one file: its cells, what they will cost, and running them. See docs/studies.md."""
