"""Compiles a client's grammar once in a short-lived subprocess, before any process that serves does.

llguidance cannot be interrupted, and has no limit that covers everything: `multipleOf: 99999989` keeps it busy
for minutes, and a chain of 15,000 rules overflows its stack. The child is this file, run with no site packages,
so that it starts in milliseconds.
"""

import contextlib
import importlib.util
import resource
import signal
import subprocess
import sys
import threading

CPU_SECONDS = 3
MEMORY_BYTES = 2 * 2**30
STACK_BYTES = 2**20  # well under that of the threads which compile it again
WAIT_SECONDS = 60  # for a machine so busy that the child gets no CPU


def try_compiling(grammar: str) -> None:
    """Raise `ValueError` if compiling exceeds a limit. Other errors are left for `compiler.compiled` to report."""
    from llguidance import _lib

    command = [sys.executable, "-I", "-S", __file__, _lib.__file__]
    child = subprocess.run(command, input=grammar.encode(), capture_output=True, timeout=WAIT_SECONDS)
    if child.returncode == -signal.SIGPROF:
        raise ValueError(f"must compile within {CPU_SECONDS} s of CPU time: make it smaller or simpler")
    if child.returncode in (-signal.SIGSEGV, -signal.SIGBUS, -signal.SIGABRT):
        raise ValueError(
            f"must compile within {MEMORY_BYTES >> 30} GiB of memory and {STACK_BYTES >> 20} MiB of stack: "
            "make it smaller, or shorten its chains of references"
        )
    if child.returncode:
        raise subprocess.SubprocessError(f"the compiler exited with status {child.returncode}: {child.stderr[-200:]!r}")


def _compile(library: str) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ValueError):  # a lower limit is in force, or the system does not support this one
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    spec = importlib.util.spec_from_file_location("_lib", library)
    assert spec and spec.loader
    lib = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(lib)
    grammar, tokenizer = sys.stdin.buffer.read().decode(), lib.LLTokenizer("byte")
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
    threading.stack_size(STACK_BYTES)
    thread = threading.Thread(target=lambda: lib.LLMatcher(tokenizer, grammar, log_level=0).compute_bitmask())
    thread.start()
    thread.join()


if __name__ == "__main__":
    _compile(sys.argv[1])
