"""Lines, CSV and LibSVM, beside tf.data, scikit-learn and plain Python."""
