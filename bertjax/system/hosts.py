"""The processes that share a job: how they find each other, and how they agree. One alone pays nothing.

Every host must make the same calls in the same order.
"""

import json
import logging
import os
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import fields
from glob import glob
from importlib.util import find_spec
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from bertjax.config.settings import RunSettings
from bertjax.errors import UsageError
from bertjax.messages import log
from bertjax.rounding import round_up

_POLL_LAG = 2


def connect(stated: Mapping[str, Any]) -> None:
    """Joins the hosts that a command's settings name, or those of this Slurm step or TPU slice."""
    settings = RunSettings(
        **{field.name: stated[field.name] for field in fields(RunSettings) if field.name in stated}
    )
    arguments = _cluster(settings)
    if arguments is not None and not jax.distributed.is_initialized():
        # It would swallow SIGTERM, and it does not know Ctrl-C. `Poll` does its job for both.
        jax.config.update("jax_enable_preemption_service", False)
        if settings.coordinator:
            log.info("Waiting for %d processes at %s.", settings.num_processes, settings.coordinator)
        try:
            jax.distributed.initialize(**arguments)
        except (RuntimeError, ValueError) as error:
            # A notebook on a single TPU VM may have used JAX already, and needs no connection.
            if arguments or jax.process_count() > 1:
                reason = str(error).strip().splitlines()[0]
                raise UsageError(f"could not join the other hosts: {reason}") from None
    if jax.process_count() > 1 and jax.default_backend() == "gpu":
        # Only the first host writes it, and the others would wait for that host's share of the autotuning.
        jax.config.update("jax_enable_compilation_cache", False)
    if not is_first():
        log.setLevel(max(log.level, logging.ERROR))


def _cluster(settings: RunSettings) -> dict[str, Any] | None:
    """Arguments for `jax.distributed.initialize`, which by itself would ask a cloud's metadata server."""
    if settings.num_processes == 1:
        return None
    if address := settings.coordinator:
        return {
            "coordinator_address": address,
            "num_processes": settings.num_processes,
            "process_id": settings.process_id,
            "cluster_detection_method": "deactivate",
            # By default it listens on every interface, and it has no password.
            "coordinator_bind_address": address if address.startswith(("localhost:", "127.")) else None,
        }
    variable = os.environ.get
    if (tasks := int(variable("SLURM_STEP_NUM_TASKS", 1))) > 1:
        # JAX would give a node's only task just one of its GPUs.
        one_task_a_node = tasks == int(variable("SLURM_STEP_NUM_NODES", 0))
        gpus = int(variable("SLURM_GPUS_ON_NODE", 0)) if one_task_a_node else 0
        return {"cluster_detection_method": "slurm", "local_device_ids": list(range(gpus)) or None}
    on_tpu = find_spec("libtpu") and glob("/dev/accel[0-9]*") + glob("/dev/vfio/[0-9]*")
    # Colab and Kaggle set the first, as does Kubernetes, which then lists the hosts.
    alone = variable("TPU_SKIP_MDS_QUERY") or variable("TPU_VISIBLE_CHIPS")
    return {} if on_tpu and (not alone or "," in variable("TPU_WORKER_HOSTNAMES", "")) else None


def is_first() -> bool:
    """Is this the host that reports, and writes what all share?"""
    return jax.process_index() == 0


def exchange(value: Any) -> list[Any]:
    """Each host's value, which must be fit for JSON."""
    if jax.process_count() == 1:
        return [value]
    text = json.dumps(value).encode()
    longest = int(multihost_utils.process_allgather(np.int32(len(text))).max())
    padded = np.frombuffer(text.ljust(round_up(longest, 1024)), np.uint8)
    return [json.loads(message.tobytes()) for message in multihost_utils.process_allgather(padded)]


def together[Result](work: Callable[[], Result]) -> Result:
    """Does it on every host. If it fails on any, all raise that error, so that none is left waiting."""
    try:
        result = work()
    except (UsageError, OSError) as error:
        exchange(str(error))
        raise
    for host, message in enumerate(exchange(None)):
        if message is not None:
            raise UsageError(f"on host {host}: {message}")
    return result


def on_first[Result](work: Callable[[], Result]) -> Result:
    """Does it on the first host while the others wait. All get its result, which must be fit for JSON."""
    return exchange(together(lambda: work() if is_first() else None))[0]


def first_hosts(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The first host's values, on each. One at a time, since each passes through the devices."""
    if jax.process_count() == 1:
        return arrays
    return {name: multihost_utils.broadcast_one_to_all(array) for name, array in arrays.items()}


class Poll:
    """At each step, the largest of the hosts' numbers.

    Among several hosts the answer is that of two steps ago, so that asking never waits for a device.
    """

    def __init__(self) -> None:
        mesh = Mesh(np.array(jax.devices()), "devices")
        self._by_device = NamedSharding(mesh, PartitionSpec("devices"))
        self._largest = jax.jit(lambda x: jnp.max(x, 0), out_shardings=NamedSharding(mesh, PartitionSpec()))
        self._answers: deque[jax.Array] = deque()

    def __call__(self, *numbers: int) -> list[int]:
        if jax.process_count() == 1:
            return list(numbers)
        own = np.tile(np.array(numbers, np.int32), (jax.local_device_count(), 1))
        self._answers.append(self._largest(jax.make_array_from_process_local_data(self._by_device, own)))
        return self._answers.popleft().tolist() if len(self._answers) > _POLL_LAG else [0] * len(numbers)
