"""Finding, loading and running models, as teachers or as students."""
