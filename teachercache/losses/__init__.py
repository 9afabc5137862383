"""The losses that a student trains on."""
