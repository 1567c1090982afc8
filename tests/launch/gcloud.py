"""A stand-in for `gcloud compute tpus`. Its workers are local processes, each with a home of its own.

It knows only the flags that gcloud 588 documents, and keeps its state in the folder CLOUD.
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

WORKERS = 2


def parser():
    commands = {
        "queued-resources create": "name --node-id! --accelerator-type! --runtime-version! "
        "--metadata-from-file --labels --spot? --async?",
        "queued-resources delete": "name --force? --async?",
        "queued-resources list": "--format!",
        "tpu-vm scp": "source target --worker",
        "tpu-vm ssh": "name --worker --ssh-flag --command!",
    }
    assert sys.argv[1:3] == ["compute", "tpus"]
    result = argparse.ArgumentParser(allow_abbrev=False)
    for flag in f"{commands[' '.join(sys.argv[3:5])]} --zone! --project --quiet?".split():
        options = {"!": {"required": True}, "?": {"action": "store_true"}}.get(flag[-1], {})
        result.add_argument(flag.rstrip("!?"), **options)
    return result


def on_worker(folder, number, command):
    variables = {"HOME": str(folder / str(number)), "WORKER": str(number), "SLICE": str(folder)}
    return subprocess.Popen(
        command, cwd=variables["HOME"], env=os.environ | variables, start_new_session=True
    )


def power_off(folder):
    """Kills the processes that were started on the slice, known by the variable that they were given."""
    for path in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            mine = f"SLICE={folder}".encode() in (path / "environ").read_bytes().split(b"\0")
            if mine and int(path.name) != os.getpid():
                os.kill(int(path.name), signal.SIGKILL)


def preempt(folder):
    (folder / "state").write_text("SUSPENDED")
    power_off(folder)


def main(cloud, verb, options):
    with (cloud / "calls").open("a") as calls:
        print(json.dumps(sys.argv[4:]), file=calls)
    if (cloud / f"broken-{verb}").exists():
        return 1
    if verb == "list":
        for file in cloud.glob("*/state"):
            print(file.parent.name, state := file.read_text(), sep="\t")
            if state == "WAITING_FOR_RESOURCES":
                file.write_text("FAILED" if (cloud / "no-capacity").exists() else "ACTIVE")
        return 0
    folder = cloud / (options.target.split(":")[0] if verb == "scp" else options.name)
    if verb == "create":
        folder.mkdir()
        script = shutil.copy(options.metadata_from_file.removeprefix("startup-script="), folder)
        for number in range(WORKERS):
            (folder / str(number)).mkdir()
        (folder / "state").write_text("WAITING_FOR_RESOURCES")
        return on_worker(folder, 0, ["bash", script]).wait()
    if verb == "delete":
        assert options.force
        power_off(folder)
        return shutil.rmtree(folder)
    if (folder / "state").read_text() != "ACTIVE":
        return 1
    if verb == "ssh" and options.command.endswith("follow") and (cloud / "no-following").exists():
        return 255
    chosen = range(WORKERS) if options.worker == "all" else [int(options.worker)]
    copy = verb == "scp" and ["cp", options.source, options.target.split(":")[1]]
    processes = [on_worker(folder, worker, copy or ["bash", "-c", options.command]) for worker in chosen]
    # ssh gives 255 when its connection breaks.
    return max(255 if (status := process.wait()) < 0 else status for process in processes)


if __name__ == "__main__":
    sys.exit(main(Path(os.environ["CLOUD"]), sys.argv[4], parser().parse_args(sys.argv[5:])))
