"""Files: finding, inflating, indexing, caching and reading them. Nothing here knows a record format."""
