"""Models' answers, and what is extracted from them."""
