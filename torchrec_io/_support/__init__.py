"""Small helpers that know nothing of records."""
