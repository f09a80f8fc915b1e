"""Follows the tutorial in the working directory, against the installed package. Usage: how_to.py PAGE

An `sh` block is run, and a `text` block after it must match the end of its output, where `...` matches the rest of a
line. Any other block is appended to the file that the sentence before it names. The caller has installed the package,
so the lines that do that are skipped.
"""

import os
import re
import shlex
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import models
from workers.local.stack.ports import free_port
from workers.local.stack.processes import eventually

PATIENCE_SECONDS = 120
RECEIVER_PORT = 8099
LOG = Path("up.log").absolute()
INSTALLING = re.compile(r"^(python3 -m venv |\. \.venv/bin/activate|pip install ).*\n", re.MULTILINE)
# None of the caller's settings, which could name real servers.
INHERITED = re.compile(r"HOME|USER|LANG|TMPDIR|XDG_\w+|SSL_\w+|\w*CONDA\w*|\w+_PROXY", re.IGNORECASE)
ENVIRONMENT = {name: value for name, value in os.environ.items() if INHERITED.fullmatch(name)} | {
    "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    "NO_GCE_CHECK": "true",
    "METRICS_PORT": "0",
    "FLOWER_PORT": "0",
}


def require(condition, complaint):
    if not condition:
        sys.exit(f"{LOG.read_text() if LOG.exists() else ''}\nthe tutorial failed: {complaint}")


def run(script):
    """Run a block, and stay in the folder in which it ends, as the reader's shell does."""
    command = ["timeout", str(PATIENCE_SECONDS), "bash", "-euo", "pipefail", "-c", f"{script}pwd"]
    done = subprocess.run(command, env=ENVIRONMENT, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    print(f"$ {script}{done.stdout}{done.stderr}", flush=True)
    require(done.returncode == 0, f"the block exited with {done.returncode}")
    *lines, folder = done.stdout.splitlines()
    os.chdir(folder)
    return "".join(f"{line.rstrip()}\n" for line in lines)


class Stack:
    """`projections up --reload`, as in the reader's first terminal."""

    def __init__(self, command):
        with LOG.open("w") as log:
            self._process = subprocess.Popen(shlex.split(command), env=ENVIRONMENT, stdout=log, stderr=log)
        self._saved_at = 0  # The log's length when a file was last saved.

    def note_save(self):
        self._saved_at = len(LOG.read_text())

    def wait_until_up_to_date(self):
        def outcome():
            latest = LOG.read_text()[self._saved_at :].rpartition("Reloading after")[2]
            return re.findall("Up to date|Waiting for the next save", latest)

        eventually(lambda: outcome() or self._process.poll() is not None, PATIENCE_SECONDS)
        require(outcome() == ["Up to date"], "`projections up` did not load the code")

    def close(self):
        self._process.terminate()
        require(self._process.wait() == 0, f"`projections up` exited with {self._process.returncode}")


def follow(page, cleanup):
    stack, output = None, ""
    for prose, language, block in re.findall(r"(.*?)^```(\w+)\n(.*?)^```", page, re.MULTILINE | re.DOTALL):
        if stack and "Ctrl-C" in prose:
            stack = cleanup.close()
        if language == "text":
            pattern = re.escape(block).replace(re.escape("..."), ".*")
            require(re.search(rf"(?m)^{pattern}\Z", output), f"the page shows\n{block}but the output was\n{output}")
        elif language != "sh":
            require(named := re.search(r"`([\w.]+)`:\s*\Z", prose), f"no file is named for\n{block}")
            if stack:
                stack.note_save()
            with Path(named[1]).open("a") as file:
                file.write(block)
        elif block.startswith("projections up"):
            stack = Stack(block)
            cleanup.callback(stack.close)
        else:
            if stack:
                stack.wait_until_up_to_date()
            output = run(INSTALLING.sub("", block))


def main():
    require(Path(models.__file__).is_relative_to(sys.prefix), f"{models.__file__} is not the installed package's")
    # If another program has the receiver's port, it must not get the webhook.
    page = Path(sys.argv[1]).read_text().replace(str(RECEIVER_PORT), str(free_port(RECEIVER_PORT)))
    with ExitStack() as cleanup:
        follow(page, cleanup)
    print("the tutorial passed")


main()
