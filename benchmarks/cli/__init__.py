"""The command line and the view, timed as a user meets them."""
