"""A private Ray that listens on loopback and contacts nothing. Only this module imports Ray."""

import logging
import os
import secrets
import signal
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


@contextmanager
def local_ray(cpus: int, gpus: int) -> Iterator[tuple[Any, Path]]:
    """Yields the started `ray` module, and a scratch folder that lasts as long."""
    os.environ.update(
        RAY_USAGE_STATS_ENABLED="0",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # despite its name, this means loopback on Linux too
        RAY_AUTH_MODE="token",  # other users of this machine can reach loopback
    )
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    import ray  # it reads those variables as it is imported

    # Ray's sockets go in here, and a socket's path can have only about 100 characters.
    parent = None if len(tempfile.gettempdir()) < 20 else "/tmp"
    with tempfile.TemporaryDirectory(None, "rlexp", parent, ignore_cleanup_errors=True) as scratch:
        # Unless it finds this file at home, Ray asks the metadata addresses which cloud it is on.
        Path(scratch, "ray_bootstrap_config.yaml").write_text("{}")
        worker_environment = {"HOME": str(Path.home())}
        worker_environment |= dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), LOOPBACK)
        on_sigterm = signal.getsignal(signal.SIGTERM)
        try:
            with (
                mock.patch.dict(os.environ, HOME=scratch),
                warnings.catch_warnings(action="ignore"),
            ):
                ray.init(
                    address="local",
                    num_cpus=cpus,
                    num_gpus=gpus,
                    object_store_memory=2**29,  # it carries token ids, never weights
                    include_dashboard=False,
                    log_to_driver=False,
                    logging_level=logging.ERROR,
                    runtime_env={"env_vars": worker_environment},
                    _temp_dir=scratch,
                )
            signal.signal(signal.SIGTERM, on_sigterm)  # Ray's own handler aborts the process
            yield ray, Path(scratch)
        finally:
            ray.shutdown()
