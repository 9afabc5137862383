"""Conversations: their messages, and the text that a chat template makes of them."""
