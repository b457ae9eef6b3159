"""Arrays that are stored as bytes: raw, zlib, TensorProto and images."""
