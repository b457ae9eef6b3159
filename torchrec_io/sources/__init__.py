"""Sources: records by number, as columns. They know nothing of ranks, epochs or torch."""
