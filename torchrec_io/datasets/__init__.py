"""The public datasets: one base class with every method, and a thin subclass per format."""
