"""The text formats under `tables`: lines, and the delimited and JSON files that are made of them."""
