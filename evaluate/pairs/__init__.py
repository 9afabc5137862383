"""Minimal pairs: the benchmarks, their scores and the accuracies."""
