"""Remote files, and local ones that are not in the page cache."""
