"""A Ray session for the length of one run: the caller's own, one on a cluster, or one on this machine alone.

Some of this uses Ray's private names. They are looked up only when needed, so a rename stops only what depends on it.
"""

import faulthandler
import logging
import os
import signal
import socket
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pkgutil import resolve_name
from typing import Any
from urllib.parse import urlsplit

import ray

from fp8q._errors import DeviceError, UsageError

_CONNECT_SECONDS = 5.0
_CLIENT_PORT = 10001
_OBJECT_STORE_BYTES = 512 * 2**20  # only plans and checksums pass through it
_GRPC_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_CONSTANTS = "ray._private.ray_constants"
_RENAMED = (ImportError, AttributeError)
_CHECK = "Check the address, and that `ray status` works."
_REMEDY = "Start one as docs/cluster.md shows, or pass --ray local."


# A process can have one Ray session, so runs on several threads take turns to start and stop it.
_session_lock = threading.Lock()


@contextmanager
def session(address: str) -> Iterator[None]:
    """Use the caller's Ray session if there is one. Otherwise start one for the block, and undo its changes after."""
    with ExitStack() as stack:
        stack.enter_context(_session_lock)
        if ray.is_initialized():
            stack.close()  # any number of runs can share the caller's
        else:
            _connect(stack, address)
        yield


def _connect(stack: ExitStack, address: str) -> None:
    ray_log = logging.getLogger("ray")
    stack.callback(ray_log.setLevel, ray_log.level)
    if not faulthandler.is_enabled():
        stack.callback(faulthandler.disable)
    stack.callback(ray.shutdown)
    options: dict[str, Any] = {}
    if address == "local":
        _keep_to_this_machine(stack)
        options = {"include_dashboard": False, "object_store_memory": _OBJECT_STORE_BYTES}
    else:
        with suppress(*_RENAMED):
            _override(stack, _CONSTANTS, "NUM_REDIS_GET_RETRIES", 1)  # or it would try for minutes
        address = _reachable(_discover() if address == "auto" else address)
    environment = dict(os.environ)
    try:
        _init(address, options)
    finally:
        for name, value in os.environ.items():
            if value != environment.get(name):
                stack.callback(_put_variable, name, environment.get(name))


def _init(address: str, options: dict[str, Any]) -> None:
    """Call ray.init(), and keep the caller's handler for SIGTERM, which Ray replaces with one that exits."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **options)
    except SystemExit:  # a SIGTERM arrived meanwhile
        if callable(handler):
            handler(signal.SIGTERM, None)
        raise
    except Exception as error:  # Ray's errors have no common base
        cause = " ".join(str(error).split())
        raise DeviceError(f"--ray {address}: Ray did not start ({cause}). {_CHECK}") from None
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


def _discover() -> str:
    try:
        return resolve_name("ray._private.services:get_ray_address_from_environment")("auto", None)
    except ConnectionError:
        raise DeviceError(f"--ray auto: no Ray cluster is running on this machine. {_REMEDY}") from None
    except _RENAMED:
        raise DeviceError(f"--ray auto does not work with Ray {ray.__version__}. Pass --ray HOST:PORT.") from None


def _reachable(address: str) -> str:
    """`address`, if a cluster answers there. Ray takes long to give up on one, and cannot be interrupted meanwhile."""
    host, port = _host_and_port(address)
    try:
        with socket.create_connection((host, port), _CONNECT_SECONDS) as connection:
            connection.sendall(_GRPC_GREETING)
            with suppress(ConnectionResetError):  # as a cluster with TLS may answer
                if connection.recv(5) == b"HTTP/":
                    raise OSError("it is a web server, such as the dashboard; the head's own port is usually 6379")
    except OSError as error:
        raise DeviceError(f"--ray {address}: no cluster answers there ({error.strerror or error}). {_REMEDY}") from None
    return address


def _host_and_port(address: str) -> tuple[str, int]:
    with suppress(ValueError):
        url = urlsplit(address if "://" in address else f"//{address}")
        port = url.port or (_CLIENT_PORT if url.scheme else None)
        if url.hostname and port and url.scheme in ("", "ray"):
            return url.hostname.encode("idna").decode(), port
    raise UsageError(f"--ray takes auto, local, HOST:PORT or ray://HOST:PORT, not {address!r}.")


def _keep_to_this_machine(stack: ExitStack) -> None:
    """Until the stack closes, a Ray that starts listens only on loopback and contacts no other machine."""
    _set_variable(stack, "RAY_USAGE_STATS_ENABLED", "0")
    try:
        # Despite its name, this switch confines Ray to loopback on Linux too. Ray read it when it was imported.
        _override(stack, _CONSTANTS, "ENABLE_RAY_CLUSTER", False)
        _set_variable(stack, resolve_name(_CONSTANTS).ENABLE_RAY_CLUSTERS_ENV_VAR, "0")
        # Without a dashboard, and with usage reports off, Ray still starts this process, which asks the metadata
        # services of three clouds where it is. There is no switch for that.
        _override(stack, "ray._private.node:Node", "start_api_server", lambda self, **options: None)
    except _RENAMED as error:
        raise DeviceError(
            f"--ray local: fp8q cannot keep Ray {ray.__version__} off the network ({error}). "
            "Leave out --ray, or start a cluster yourself and pass its address."
        ) from None


def _set_variable(stack: ExitStack, name: str, value: str) -> None:
    """Set an environment variable until the stack closes."""
    stack.callback(_put_variable, name, os.environ.get(name))
    os.environ[name] = value


def _put_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value


def _override(stack: ExitStack, owner_name: str, name: str, value: object) -> None:
    """Replace an attribute until the stack closes. Raises one of _RENAMED if there is no such attribute."""
    owner = resolve_name(owner_name)
    stack.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)
