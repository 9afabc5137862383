"""The results folder: Parquet tables for each run, SQL views over them, and HTML pages."""
