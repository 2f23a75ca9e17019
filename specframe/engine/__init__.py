"""Requests, scheduling and the step."""
