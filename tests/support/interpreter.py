"""Spares Triton's interpreter the work that it would repeat. No result changes.

Each operation goes through Triton's front end, which checks, promotes and broadcasts types, and
then calls a builder that computes with NumPy. The front end takes most of the time and never sees
a tensor's values. So its calls of the builder are recorded once for each signature, and replayed.
"""

import dataclasses
from types import SimpleNamespace

import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle, interpreter_builder, interpreter_semantic

_OPERATORS = "add sub mul truediv floordiv mod and or xor lshift rshift lt le gt ge eq ne"
# Whatever these return follows from their arguments and from memory, unlike `program_id`.
REPLAYED = {
    *(f"__{side}{name}__" for name in _OPERATORS.split() for side in ("", "r")),
    *("__neg__", "__invert__", "__getitem__", "add", "sub", "mul", "umulhi", "maximum", "minimum"),
    *("abs", "ceil", "exp", "exp2", "log", "rsqrt", "dot", "where", "to", "cast"),
    *("arange", "full", "broadcast_to", "expand_dims", "load", "store"),
}


def speed_up(patch):
    """`patch` is a `pytest.MonkeyPatch`."""
    _skip_unused_overflow_tests(patch)
    _patch_the_language_once(patch)
    _cache_numpy_dtypes(patch)
    _replay_builtins(patch)


def _skip_unused_overflow_tests(patch):
    """Each integer add or multiply is redone in int64, for an assert that only `debug` keeps."""
    options = interpreter_builder.options
    options = dataclasses.replace(options, sanitize_overflow=options.debug)
    patch.setattr(interpreter_builder, "options", options)


def _patch_the_language_once(patch):
    """Triton does it at every launch and call of a helper. This process compiles nothing."""
    patch_lang = interpreter._patch_lang
    patched_modules = set()
    scope = SimpleNamespace(restore=lambda: None)

    def patch_once(function):
        if function.__module__ not in patched_modules:
            patched_modules.add(function.__module__)
            patch_lang(function)
        return scope

    patch.setattr(interpreter, "_patch_lang", patch_once)


def _cache_numpy_dtypes(patch):
    """Triton builds the whole table for each look-up."""
    look_up = interpreter._get_np_dtype
    by_name = {}

    def cached(dtype):
        if dtype.name not in by_name:
            by_name[dtype.name] = look_up(dtype)
        return by_name[dtype.name]

    patch.setattr(interpreter, "_get_np_dtype", cached)


def _replay_builtins(patch):
    patch_attr = interpreter._patch_attr

    def with_replay(owner, name, *others):
        patch_attr(owner, name, *others)
        if name in REPLAYED:
            setattr(owner, name, replaying(getattr(owner, name)))

    patch.setattr(interpreter, "_patch_attr", with_replay)


def replaying(builtin):
    recordings = {}

    def call(*args, **kwargs):
        if interpreter_semantic.builder is not interpreter_builder:  # within a recording
            return builtin(*args, **kwargs)
        kwargs.pop("_semantic", None)
        handles = []
        key = (*kwargs, _signature((*args, *kwargs.values()), handles))
        if recording := recordings.get(key):
            return recording.replay(handles)
        if len(set(map(id, handles))) < len(handles):  # in x * x, a call's operand could be either
            return builtin(*args, **kwargs)
        recording = _Recording(handles)
        result = recording.record(builtin, args, kwargs)
        recordings[key] = recording
        return result

    return call


def _signature(values, handles):
    """All that the front end can see of `values`. Their tensors' handles join `handles`."""
    parts = []
    for value in values:
        kind = type(value)
        if kind is tl.tensor:
            handles.append(value.handle)
            parts.append(value.type.name)
        elif kind is tl.constexpr:
            parts.append((kind, _signature((value.value,), handles)))
        elif kind in (tuple, list, tl.tuple):
            parts.append((kind, _signature(value, handles)))
        else:
            parts.append((kind, repr(value)))  # which tells 0.0 from -0.0
    return tuple(parts)


class _Recording:
    """Stands in for the builder during one call of a builtin.

    A slot is an index among the handles: first the arguments', then each call's result. What
    depends on no argument is a constant, and is not computed again.
    """

    def __init__(self, handles):
        self._handles = list(handles)
        self._calls = []  # (method, arguments, [(index among them, slot)])

    def __getattr__(self, name):
        method = getattr(interpreter_builder, name)
        if not callable(method):
            return method

        def recorded(*args):
            result = method(*args)
            slots = [(index, self._slot(arg)) for index, arg in enumerate(args)]
            if inputs := [(index, slot) for index, slot in slots if slot is not None]:
                constants = [
                    arg if slot is None else None
                    for arg, (_, slot) in zip(args, slots, strict=True)
                ]
                self._calls.append((method, constants, inputs))
                # A new object, since the builder may return an operand as it is.
                result = dataclasses.replace(result) if isinstance(result, TensorHandle) else result
                self._handles.append(result)
            return result

        return recorded

    def record(self, builtin, args, kwargs):
        interpreter_semantic.builder = self
        try:
            result = builtin(*args, **kwargs)
        finally:
            interpreter_semantic.builder = interpreter_builder
        self._result_slot = self._slot(result.handle)
        self._result_fields = vars(result).copy()
        self._handles = []
        return result

    def replay(self, handles):
        for method, constants, inputs in self._calls:
            args = constants.copy()
            for index, slot in inputs:
                args[index] = handles[slot]
            handles.append(method(*args))
        result = object.__new__(tl.tensor)
        vars(result).update(self._result_fields)
        if self._result_slot is not None:
            result.handle = handles[self._result_slot]
        return result

    def _slot(self, value):
        if not isinstance(value, TensorHandle):
            return None
        return next((slot for slot, each in enumerate(self._handles) if each is value), None)
