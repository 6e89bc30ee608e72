"""The options that XLA is given with each of a step's programs."""

import logging
import os
from collections.abc import Mapping

import jax
import jax.numpy as jnp

from paxlite.errors import InputError, gist

logger = logging.getLogger(__name__)

Options = Mapping[str, bool | int | float | str]

_DEFAULTS: Mapping[str, Options] = {
    # XLA would share out the tuning of a program's kernels among all the processes, and wait for
    # each. But a process compiles only its own stages, and not those that it finds in its cache.
    "gpu": {"xla_gpu_shard_autotuning": False},
    # A library does the products. LLVM's higher levels take half as long again to compile the
    # rest, and make it no faster.
    "cpu": {"xla_backend_optimization_level": 1, "xla_cpu_prefer_vector_width": 512},
}


def for_platform(platform: str, given: Options) -> Options:
    """`given`, with our defaults for that platform where `XLA_FLAGS` has no other value."""
    flags = os.environ.get("XLA_FLAGS", "")
    defaults = _DEFAULTS.get(platform, {})
    return {name: value for name, value in defaults.items() if name not in flags} | dict(given)


def check_ahead(options: Options) -> None:
    """With no accelerator. A CPU's compiler knows the options of a GPU's, but not of a TPU's."""
    is_for_tpu = lambda name: name.startswith(("xla_tpu_", "xla_jf_", "xla_sc_", "megascale_"))
    if unchecked := [name for name in options if is_for_tpu(name)]:
        logger.info("Only a TPU's compiler can check %s.", ", ".join(unchecked))
    if known := {name: value for name, value in options.items() if not is_for_tpu(name)}:
        check(known, jax.local_devices(backend="cpu")[0])


def check(options: Options, device: jax.Device) -> None:
    """Refuses an option that `device`'s compiler does not take."""
    x = jax.ShapeDtypeStruct(
        (), jnp.float32, sharding=jax.sharding.make_single_device_sharding(device)
    )
    for name, value in options.items():
        try:
            jax.jit(jnp.negative).lower(x).compile(
                dict(for_platform(device.platform, {name: value}))
            )
        except (jax.errors.JaxRuntimeError, TypeError, ValueError) as error:
            raise InputError(
                f"COMPILER_OPTIONS has {name!r}: {value!r}, which the {device.platform.upper()} "
                f"compiler of jax {jax.__version__} refuses ({gist(error)}). Correct it or remove "
                "it. An option's name is that of its XLA flag, without the dashes.",
                "COMPILER_OPTIONS",
            ) from error
