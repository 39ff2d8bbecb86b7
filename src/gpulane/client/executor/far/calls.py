"""Calls and their outcomes as bytes, and the process that turns the one into the other."""

from __future__ import annotations

import faulthandler
import functools
import io
import linecache
import marshal
import os
import pickle
import sys
import traceback
from contextlib import suppress
from types import CodeType, FunctionType
from typing import Any

import cloudpickle  # type: ignore[import-untyped]

from . import wire

SENT_NAME = "_gpulane.calls"  # this module's name in a worker
_CLASSES: Any = cloudpickle.cloudpickle._DYNAMIC_CLASS_TRACKER_BY_ID  # those that travel by value
_CLASS_IDS: Any = cloudpickle.cloudpickle._DYNAMIC_CLASS_TRACKER_BY_CLASS
_CACHED: Any = type(functools.cache(id))
_NAMED = type, FunctionType, _CACHED
_FUNCTIONS_KEPT = 16
_LENGTH_BYTES = 8
_MISSING_MODULE = """
gpulane: the worker's Python is {}. Name your own files in inputs, as in inputs=["."], and
give it packages with python=, image= or setup=.
"""
_clients_classes: set[str] = set()
code_files: set[str] = set()  # those from which code has been pickled


def client_class(id: str) -> type:
    """A class that the client has sent. Its copy would replace the methods of the original."""
    return _CLASSES[id]  # type: ignore[no-any-return]


def exception(kind: Any, base: Any, arguments: tuple[object, ...]) -> BaseException:
    """An exception made without its own constructor, which may want other arguments."""
    error: BaseException = base.__new__(kind, *arguments)
    base.__init__(error, *arguments)
    return error


def cached(function: FunctionType, parameters: dict[str, Any]) -> object:
    return functools.lru_cache(**parameters)(function)


@functools.cache
def _send_whole_if_unfindable(name: str | None) -> None:
    """A module that was loaded from a path can't be imported by its name, so it goes by value."""
    if name and name != "__main__" and getattr(module := sys.modules.get(name), "__file__", None):
        with suppress(Exception):
            if not any(each.find_spec(name.partition(".")[0], None) for each in sys.meta_path):
                cloudpickle.register_pickle_by_value(module)


class _CallPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type) and _CLASS_IDS.get(value) in _clients_classes:
            return client_class, (_CLASS_IDS[value],)
        if __name__ != SENT_NAME and isinstance(value, type | FunctionType):
            _send_whole_if_unfindable(getattr(value, "__module__", None))
        if type(value) is CodeType:  # with its file's name, which cloudpickle may leave out
            code_files.add(value.co_filename)
            return marshal.loads, (marshal.dumps(value, 2),)
        if type(value) is _CACHED and value.__module__ == "__main__":
            return cached, (value.__wrapped__, value.cache_parameters())
        if isinstance(value, BaseException):
            kind: Any = type(value)
            base = next(each for each in kind.__mro__ if each.__module__ == "builtins")
            is_usual = (kind.__reduce__, kind.__reduce_ex__) == (
                base.__reduce__,
                base.__reduce_ex__,
            )
            if is_usual and kind is not base and hasattr(base, "args"):
                _, arguments, *state = base.__reduce__(value)
                return exception, (kind, base, arguments), *state
        return super().reducer_override(value)


class _CallUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        is_this = module in (SENT_NAME, "gpulane.client.executor.far.calls")
        return globals()[name] if is_this else super().find_class(module, name)


def _load_with_script(stream: io.BytesIO) -> tuple[Any, dict[str, object]]:
    """A value, and the functions and classes of the client's script that came with it, by name."""
    unpickler: Any = _CallUnpickler(stream)
    value = unpickler.load()
    return value, {
        each.__name__: each
        for each in unpickler.memo.copy().values()
        if issubclass(type(each), _NAMED)
        and getattr(each, "__module__", None) == "__main__"
        and each.__qualname__.isidentifier()
    }


def dumps(value: object) -> bytes:
    stream = io.BytesIO()
    _CallPickler(stream, pickle.HIGHEST_PROTOCOL).dump(value)
    return stream.getvalue()


def loads(data: bytes) -> Any:
    return _CallUnpickler(io.BytesIO(data)).load()


def joined(surroundings: bytes, function: bytes, arguments: bytes) -> bytes:
    """The body of a call. The surroundings are empty unless they are new to the worker."""
    first, second = (len(part).to_bytes(_LENGTH_BYTES, "big") for part in (surroundings, function))
    return b"".join([first, surroundings, second, function, arguments])


def next_part(body: io.BytesIO) -> bytes:
    return body.read(int.from_bytes(body.read(_LENGTH_BYTES), "big"))


class CallRunner:
    """Runs calls in this process.

    A call's arguments are a list of argument tuples, one for each item of a chunk, and keywords.
    Its outcome is the values up to the first failure, and that failure.
    """

    def __init__(self, surroundings: bytes = b"") -> None:
        self._unapplied, self._pid = surroundings, os.getpid()
        self._own_path, self._start = list(sys.path), os.getcwd()
        self._modules = ""  # the folder of those that the client has sent
        self._functions: dict[bytes, tuple[FunctionType, dict[str, object]]] = {}
        self.wants_exit = False  # the last call raised SystemExit
        with suppress(Exception):
            faulthandler.enable()

    def run(self, body: io.BytesIO) -> bytes:
        values, failure, self.wants_exit = [], None, False
        try:
            self._apply(next_part(body) or self._unapplied)
            known = set(_CLASSES)
            try:
                called, named = self._function(next_part(body))
                (rows, keywords), passed = _load_with_script(body)
            finally:
                body.close()  # which frees its memory for the call
                _clients_classes.update(set(_CLASSES) - known)
            # Where plain pickle looks for them, as in torch.save or a multiprocessing pool.
            vars(sys.modules["__main__"]).update(passed | named)
            for row in rows:
                values.append(called(*row, **keywords))
        except BaseException as error:
            failure, self.wants_exit = _failure(error), isinstance(error, SystemExit)
        for stream in sys.stdout, sys.stderr:
            with suppress(Exception):
                stream.flush()
        if os.getpid() != self._pid:  # the function has forked, and returned in both processes
            os._exit(int(bool(failure)))
        try:
            return dumps((values, failure))
        except BaseException as error:
            note = "gpulane: the function returned, but its result can't be pickled.\n"
            return dumps(([], _failure(error, note)))

    def _function(self, pickled: bytes) -> tuple[Any, dict[str, object]]:
        """A plain function is kept, so that its globals last as those of a module would."""
        kept = self._functions.pop(pickled, None)
        function, named = kept or _load_with_script(io.BytesIO(pickled))
        if type(function) is FunctionType and not function.__closure__:
            self._functions[pickled] = function, named
            if len(self._functions) > _FUNCTIONS_KEPT:
                del self._functions[next(iter(self._functions))]
        return function, named

    def _apply(self, surroundings: bytes) -> None:
        """Take on the client's search path, arguments, modules and source lines."""
        self._unapplied = b""
        if not surroundings:
            return
        first, sys.argv[:], sources, scripts = pickle.loads(surroundings)
        for name, lines in scripts.items():  # for tracebacks, and for compilers that read source
            linecache.cache[name] = 0, None, lines, name
        if sources and not self._modules:
            import atexit
            import shutil
            import tempfile

            self._modules = tempfile.mkdtemp(prefix="gpulane-modules-")
            atexit.register(shutil.rmtree, self._modules, ignore_errors=True)
        for name, source in sources.items():
            os.makedirs(os.path.dirname(path := f"{self._modules}/{name}"), exist_ok=True)
            with open(path, "wb") as file:
                file.write(source)
        first = [os.path.normpath(os.path.join(self._start, each)) for each in first]
        sys.path[:] = filter(None, dict.fromkeys([*first, *self._own_path, self._modules]))
        sys.path_importer_cache.clear()


def _failure(error: BaseException, note: str = "") -> tuple[bytes, str, str]:
    """The exception pickled as far as it can be, its one line and its traceback."""
    frames = error.__traceback__ and error.__traceback__.tb_next  # without `run`
    text = "".join(traceback.format_exception(type(error), error, frames)) + note
    line = "".join(traceback.format_exception_only(type(error), error)).strip()
    if isinstance(error, ModuleNotFoundError):
        text += _MISSING_MODULE.format(sys.executable)
    with suppress(Exception):
        return dumps(error), line, text
    with suppress(Exception):
        error.args = tuple(map(_picklable, error.args))
        vars(error).update({name: _picklable(value) for name, value in vars(error).items()})
        return dumps(error), line, text
    return b"", line, text


def _picklable(value: object) -> object:
    with suppress(Exception):
        dumps(value)
        return value
    return repr(value)


def serve(channel: int, surroundings: bytes) -> None:
    """Run each call that comes from the worker, until it hangs up.

    The number of an answer says whether the call raised SystemExit.
    """

    def let_go() -> None:  # or a data loader's process would hide this one's death
        os.dup2(null := os.open(os.devnull, os.O_RDWR), channel, inheritable=False)
        os.close(null)

    os.register_at_fork(after_in_child=let_go)
    runner = CallRunner(surroundings)
    with open(channel, "rb", closefd=False) as stream, suppress(ConnectionError):
        while call := wire.receive(stream):
            body = io.BytesIO(call.body)
            del call
            outcome = runner.run(body)
            wire.send(channel, wire.Letter(wire.RESULT, number=runner.wants_exit, body=outcome))
            del outcome
