"""`specframe bench`: configs against plain decoding, in one interleaved run."""
