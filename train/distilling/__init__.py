"""`tc distil`: from a teacher and some text to a student, in a given time. See docs/distil.md."""
