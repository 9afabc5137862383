"""The cache on disk, in three layers: arrays, parts, and the manifests that admit them. See docs/format.md."""
