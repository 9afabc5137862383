"""Quantised students: llama-quantize's file, with better codes and trained scales. See docs/quantising.md."""
