"""Measures of a student: how well it matches its teacher."""
