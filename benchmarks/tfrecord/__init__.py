"""TFRecord reading and writing, beside tf.data, DALI and the `tfrecord` package."""
