"""The processes of tensor parallelism: starting or joining them, their links, and their end."""
