"""Runs `compile_kernels` in a process of its own, and judges what it compiled."""

import ast
import json
import os
import subprocess
import sys

GPUS = {"A100": (80, 163), "L4": (89, 99), "H100": (90, 227)}  # capability, and KB of shared memory for one program
PRODUCTS = ("_attend_part", "_multiply")


def kernels_in(root):
    """The names of all Triton functions in the repository that are launched, and not called by another."""
    files = [
        path for folder in ("workers", "cluster", "benchmarks", "examples") for path in (root / folder).rglob("*.py")
    ]
    nodes = [node for path in files if "triton" in (text := path.read_text()) for node in ast.walk(ast.parse(text))]
    functions = [
        node
        for node in nodes
        if isinstance(node, ast.FunctionDef) and any("jit" in ast.unparse(each) for each in node.decorator_list)
    ]
    called = {ast.unparse(node.func) for each in functions for node in ast.walk(each) if isinstance(node, ast.Call)}
    return {function.name for function in functions} - called


def compile_for(gpu, root, cache, *cases):
    """A TRITON_CACHE_DIR that is set is used in place of `cache`."""
    environment = {"TRITON_CACHE_DIR": str(cache), **os.environ, "TRITON_INTERPRET": "0"}
    command = [sys.executable, "-m", "tests.workers.models.cuda.compile_kernels", str(GPUS[gpu][0]), *cases, "--json"]
    return json.loads(subprocess.check_output(command, env=environment, cwd=root))


def faults_of(gpu, kernels):
    capability, shared = GPUS[gpu]
    return [
        (fault, kernel)
        for kernel in kernels
        for fault, holds in {
            "is for another GPU": not kernel["target"].startswith(f"sm_{capability}"),
            "spills registers": kernel["spilled"],
            "needs too much shared memory": kernel["shared"] > 1024 * shared,
            "uses no tensor cores": kernel["name"] in PRODUCTS and not kernel["tensor_cores"],
            "waits for all its loads before it computes": kernel["name"] in PRODUCTS and not kernel["in_flight"],
            "compiles after start-up": kernel["late"],
        }.items()
        if holds
    ]
