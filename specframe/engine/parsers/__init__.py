"""Splitting a chat's reply into reasoning, content and tool calls.

Every parser reads text in pieces, and its result does not depend on where the pieces are cut.
transformers' response parser is not used: it raises on a malformed call, strips the indentation of
XML arguments, and reopens the reasoning at any `<think>` in the answer.
"""
