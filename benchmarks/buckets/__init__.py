"""Data in a bucket: what is fetched, how soon a pass starts, and how well it is mixed."""
