"""One feature of many records, and what is done to it: decoding, casting, cutting, packing and padding."""
