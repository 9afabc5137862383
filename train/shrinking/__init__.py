"""Cutting a student from its teacher."""
