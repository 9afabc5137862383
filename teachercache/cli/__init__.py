"""Flags made from options, and the core's commands."""
