"""Lines, CSV and LibSVM, beside tf.data and scikit-learn."""
