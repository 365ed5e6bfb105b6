"""Plays the `docker` program with no engine. It records its calls, and `run` executes the command on this machine.

As in a container, the command gets only the variables that --env names, and outlives a client that is killed.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

HERE = Path(os.environ["STAND_IN_DOCKER_FOLDER"])


def run(words):
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for name in ["name", "user", "cpus", "shm-size", "memory", "gpus", "mount", "workdir", "env"]:
        parser.add_argument(f"--{name}", action="append")
    for name in ["rm", "init"]:
        parser.add_argument(f"--{name}", action="store_true")
    options = parser.parse_args(words[: words.index("--")])
    _image, program, *arguments = words[words.index("--") + 1 :]
    assert program == "python", "the image has no other Python"
    variables = {}
    for entry in options.env:
        name, equals, value = entry.partition("=")
        variables[name] = value if equals else os.environ[name]
    command = [sys.executable, *arguments]
    container = subprocess.Popen(command, cwd=options.workdir[0], env=variables, start_new_session=True)
    (HERE / options.name[0]).write_text(str(container.pid))
    signal.signal(signal.SIGTERM, lambda number, _frame: container.send_signal(number))
    return container.wait()


def main(words):
    with (HERE / "calls.jsonl").open("a") as calls:
        print(json.dumps(words), file=calls)
    match words:
        case ["image", "inspect", "--", image]:
            return 0 if image in ("onefile-rl", "mine:2") else f"Error: No such image: {image}"
        case ["rm", "--force", name]:
            return os.kill(int((HERE / name).read_text()), signal.SIGKILL)
        case ["run", *rest]:
            return run(rest)
    return f"unknown command: {words}"


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
