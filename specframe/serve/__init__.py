"""The OpenAI-compatible server.

The engine has a process of its own. On threads, the two would take turns on the interpreter, and
the GPU would wait for every chunk of JSON.
"""
