"""Settings: their types, and where they are read from."""
