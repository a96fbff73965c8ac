"""The patches of Ray's private code that isolation needs. Ray has no settings for them, so its version is pinned.

If Ray renames a patched attribute, the patch raises before any process starts.
"""

import contextlib
import os
import secrets
from collections.abc import Iterator
from unittest import mock


def bind_to_loopback() -> contextlib.AbstractContextManager[object]:
    """Make Ray bind to 127.0.0.1 instead of the machine's network address. The caller restores the environment."""
    from ray._private import ray_constants

    os.environ[ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR] = "0"
    return mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False)  # Ray read the variable on import


@contextlib.contextmanager
def use_random_token() -> Iterator[None]:
    """Keep this machine's other users out of the cluster, without a token file in the home directory."""
    from ray._raylet import AuthenticationTokenLoader, Config

    os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
    AuthenticationTokenLoader.instance().reset_cache()
    Config.initialize("")
    try:
        yield
    finally:
        AuthenticationTokenLoader.instance().reset_cache()


def disable_head_servers() -> contextlib.AbstractContextManager[object]:
    """Start a head without the dashboard process and the autoscaler.

    The first queries the cloud metadata addresses, even with the dashboard and usage statistics off. The second serves
    metrics on a fixed port without authentication.
    """
    from ray._private import node

    return mock.patch.multiple(node.Node, start_api_server=mock.DEFAULT, start_monitor=mock.DEFAULT)


def disable_auto_init() -> None:
    """Make a Ray call without a cluster raise, for the rest of the process.

    By default it runs a plain `ray.init()`, which queries the cloud metadata addresses. Tune's finalizers, and the
    clean-up after an interrupt, can make such a call after the cluster has stopped.
    """
    from ray._private import auto_init_hook

    mock.patch.object(auto_init_hook, "enable_auto_connect", False).start()


def withhold_driver_environment() -> contextlib.AbstractContextManager[object]:
    """Give Tune's actors no runtime environment, into which Tune would copy the driver's AWS keys."""
    from ray.tune.execution import class_cache

    return mock.patch.multiple(class_cache, DEFAULT_ENV_VARS={}, ENV_VARS_TO_PROPAGATE=set())
