"""The HTML pages of an attribution and of a study."""
