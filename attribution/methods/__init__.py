"""The methods that compare a student with its candidate teachers, and their verdicts."""
