"""Weights that are not simply loaded whole: adapters, quantised checkpoints, and models too large for a device."""
