"""Runs a Python program in a fork of a process that has imported torch and nothing else, which saves two seconds."""

import functools
import json
import os
import select
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

# The program runs from the server's top level, so that an uncaught error or an exit ends it in the ordinary way.
SERVER = """
def _serve():
    import gc, json, os, runpy, sys, torch

    gc.freeze()
    for line in sys.stdin:
        child = os.fork()
        if not child:
            break
        print(child, flush=True)
        status = os.waitpid(child, 0)[1]
        print(-os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status), flush=True)
    else:
        os._exit(0)
    gc.unfreeze()
    (first, *rest), folder, environment, outputs = json.loads(line)
    for descriptor, path in enumerate([os.devnull, *outputs]):
        os.dup2(opened := os.open(path, os.O_RDWR | os.O_APPEND), descriptor)
        os.close(opened)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    sys.path_importer_cache.clear()
    del globals()["_serve"]
    if first == "-c":
        sys.argv = [first, *rest[1:]]
        return compile(rest[0], "<string>", "exec")
    if first == "-m":
        sys.argv, sys.path[0] = [first, *rest[1:]], folder
        return f"__import__('runpy').run_module({rest[0]!r}, run_name='__main__', alter_sys=True)"
    path = globals()["__file__"] = os.path.abspath(first)
    sys.argv, sys.path[0] = [first, *rest], os.path.dirname(path)
    with open(path) as file:
        return compile(file.read(), path, "exec")

exec(_serve())
"""


@functools.lru_cache(maxsize=None)
def _server(search_path, owner):
    environment = {**os.environ, "PYTHONPATH": search_path}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    return subprocess.Popen([sys.executable, "-c", SERVER], env=environment, **pipes)


def run(arguments, cwd, environment, timeout):
    """As `subprocess.run` of this Python."""
    server = _server(environment["PYTHONPATH"], os.getpid())
    with tempfile.TemporaryDirectory() as folder:
        outputs = [Path(folder, name) for name in ("stdout", "stderr")]
        for output in outputs:
            output.touch()
        request = [arguments, str(cwd or os.getcwd()), environment, list(map(str, outputs))]
        server.stdin.write(f"{json.dumps(request)}\n".encode())
        child = int(server.stdout.readline())
        if not select.select([server.stdout], [], [], timeout)[0]:
            os.kill(child, signal.SIGKILL)
            server.stdout.readline()
            raise subprocess.TimeoutExpired(arguments, timeout)
        status = int(server.stdout.readline())
        return subprocess.CompletedProcess(arguments, status, *(output.read_text() for output in outputs))
