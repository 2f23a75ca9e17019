"""The modules that `specframe new` copies, with MODE_NAME replaced."""
