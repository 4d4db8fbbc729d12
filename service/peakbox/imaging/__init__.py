"""Image decoding, preprocessing and annotation."""
