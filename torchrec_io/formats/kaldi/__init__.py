"""Speech features: Kaldi's archives and OpenNMT-tf's sequence records."""
