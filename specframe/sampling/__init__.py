"""Sampling options, grammars and the built-in acceptance rules."""
