"""Packed batches, the teacher's targets in them, and the order in which an epoch reads them."""
