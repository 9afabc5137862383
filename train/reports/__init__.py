"""The figures of Yamakoshi et al. (2025) from a results folder: the numbers, their plots, and the page."""
