"""ArrayRecord: Riegeli files that end in a table of their groups of records."""
