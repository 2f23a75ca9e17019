"""Bringing FP8 and INT4 weights to the one layout that the kernels read."""
