"""Models behind an HTTP endpoint: the client that generation shares, and a teacher that vLLM or SGLang serves."""
