"""From files to token ids: the readers, the tokenizer and the corpus."""
