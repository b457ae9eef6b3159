"""The ImageNet pipeline on photographs, beside tf.data and DALI."""
