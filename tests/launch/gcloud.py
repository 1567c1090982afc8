"""A stand-in for `gcloud compute tpus`. Its workers are local processes, each with a home of its own.

It knows only flags that gcloud documents, and keeps its state in the folder CLOUD. Files there steer it:

- `errors-VERB`: each call fails with the next line as its message, until none is left.
- `failures`: each request ends as FAILED with the next line as its reason, until none is left.
- `provisioning`: requests stay in that state.
- `missing`: the gs:// paths that do not exist.
- `no-following`: the connection breaks while a run is followed.
- `start-up`: the start-up script runs.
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
LEFT_BEHIND = "HF_TOKEN", "TFDS_DATA_DIR", "MINE"


def parser(verb, alpha):
    route = "--internal-ip?" + " --tunnel-through-iap?" * alpha
    commands = {
        "queued-resources create": "name --node-id! --accelerator-type! --runtime-version! "
        "--metadata-from-file --labels --spot? --internal-ips?",
        "queued-resources delete": "name --force? --async?",
        "queued-resources describe": "name --format!",
        "queued-resources list": "--format!",
        "tpu-vm scp": f"source target --worker {route}",
        "tpu-vm ssh": f"name --worker --ssh-flag --command! {route}",
    }
    result = argparse.ArgumentParser(allow_abbrev=False)
    for flag in f"{commands[verb]} --zone! --project --quiet?".split():
        options = {"!": {"required": True}, "?": {"action": "store_true"}}.get(flag[-1], {})
        result.add_argument(flag.rstrip("!?"), **options)
    return result


def on_worker(folder, number, command):
    variables = {"HOME": str(folder / str(number)), "WORKER": str(number), "SLICE": str(folder)}
    # SSH does not carry variables. The rest stand for the worker's own set-up.
    kept = {name: value for name, value in os.environ.items() if name not in LEFT_BEHIND}
    return subprocess.Popen(command, cwd=variables["HOME"], env=kept | variables, start_new_session=True)


def power_off(folder):
    """Kills the processes that were started on the slice, known by the variable that they were given."""
    for path in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            mine = f"SLICE={folder}".encode() in (path / "environ").read_bytes().split(b"\0")
            if mine and int(path.name) != os.getpid():
                os.kill(int(path.name), signal.SIGKILL)


def set_state(folder, state):
    """At once, since a call may be killed or be read by another."""
    (draft := folder / f"state-{os.getpid()}").write_text(state)
    draft.replace(folder / "state")


def suspend(folder, initiator="SERVICE"):
    """As a preemption does, or by USER the start of a deletion."""
    (folder / "value(state.stateInitiator)").write_text(initiator)
    set_state(folder, "SUSPENDING")
    power_off(folder)


def lines(file):
    return file.read_text().splitlines() if file.exists() else []


def next_line(file):
    if not (left := lines(file)):
        return None
    file.write_text("\n".join(left[1:]))
    return left[0]


def advance(cloud, folder, state):
    """A state that passes by itself lasts for one listing."""
    if state == "DELETING":
        shutil.rmtree(folder)
    elif state == "SUSPENDING":
        set_state(folder, "SUSPENDED")
    elif state in ("WAITING_FOR_RESOURCES", "PROVISIONING"):
        if (cloud / "provisioning").exists():
            set_state(folder, "PROVISIONING")
        elif reason := next_line(cloud / "failures"):
            (folder / "value(state.failedData.error.message)").write_text(reason)
            set_state(folder, "FAILED")
        else:
            set_state(folder, "ACTIVE")


def create(cloud, folder, options):
    folder.mkdir()
    script = shutil.copy(options.metadata_from_file.removeprefix("startup-script="), folder)
    for number in range(WORKERS):
        (folder / str(number)).mkdir()
    if options.internal_ips:
        (folder / "private").touch()
    set_state(folder, "WAITING_FOR_RESOURCES")
    return on_worker(folder, 0, ["bash", script]).wait() if (cloud / "start-up").exists() else 0


def delete(folder, state, options):
    if state in ("PROVISIONING", "SUSPENDING", "DELETING") or (state == "ACTIVE" and not options.force):
        return f"ERROR: DeleteQueuedResource is not supported when state is {state}"
    power_off(folder)
    if vars(options)["async"]:  # Its caller has just been powered off, and will not look again.
        return shutil.rmtree(folder)
    set_state(folder, "DELETING")
    return 0


def connect(cloud, folder, verb, options):
    if (folder / "private").exists() and not (options.internal_ip or vars(options).get("tunnel_through_iap")):
        return 255
    if verb == "ssh" and options.command.endswith("follow") and (cloud / "no-following").exists():
        return 255
    chosen = range(WORKERS) if options.worker == "all" else [int(options.worker)]
    copy = verb == "scp" and ["cp", options.source, options.target.split(":")[1]]
    processes = [on_worker(folder, worker, copy or ["bash", "-c", options.command]) for worker in chosen]
    # ssh gives 255 when its connection breaks.
    return max(255 if (status := process.wait()) < 0 else status for process in processes)


def tpus(cloud, verb, options):
    if verb == "list":
        for file in list(cloud.glob("*/state")):
            print(file.parent.name, state := file.read_text(), sep="\t")
            advance(cloud, file.parent, state)
        return 0
    folder = cloud / (options.target.split(":")[0] if verb == "scp" else options.name)
    if verb == "create":
        return create(cloud, folder, options)
    if not folder.exists():
        return "ERROR: NOT_FOUND"
    if verb == "describe":
        return print(*lines(folder / options.format))
    state = (folder / "state").read_text()
    if verb == "delete":
        return delete(folder, state, options)
    return connect(cloud, folder, verb, options) if state == "ACTIVE" else 1


def main(cloud, words):
    if words[:2] == ["storage", "ls"]:
        return "ERROR: One or more URLs matched no objects." if words[2] in lines(cloud / "missing") else 0
    alpha = words[0] == "alpha"
    compute, product, group, verb, *rest = words[alpha:]
    assert (compute, product) == ("compute", "tpus")
    options = parser(f"{group} {verb}", alpha).parse_args(rest)
    with (cloud / "calls").open("a") as calls:
        print(json.dumps([verb, *rest]), file=calls)
    return next_line(cloud / f"errors-{verb}") or tpus(cloud, verb, options)


if __name__ == "__main__":
    sys.exit(main(Path(os.environ["CLOUD"]), sys.argv[1:]))
