"""Compiles the optimizers for TPUs and a GPU without the hardware, and reads the compilers' output.

Importing this package sets the environment that the compilers need, so it must come before JAX.
"""

import importlib.util
import os
import sys
from pathlib import Path

if "jax" in sys.modules and os.environ.get("TPU_SKIP_MDS_QUERY") != "1":
    raise ImportError("Import benchmarks.compilers before JAX, or libtpu may use the network.")

os.environ.update(
    JAX_PLATFORMS="cpu",
    # Without these three, libtpu asks a cloud metadata address what machine it is on.
    TPU_SKIP_MDS_QUERY="1",
    TPU_ACCELERATOR_TYPE="v5litepod-4",
    TPU_WORKER_HOSTNAMES="localhost",
    TPU_LOG_DIR="disabled",
    ALLOW_MULTIPLE_LIBTPU_LOAD="1",
    JAX_SKIP_CUDA_CONSTRAINTS_CHECK="1",
    JAX_ENABLE_COMPILATION_CACHE="false",
)
if _nvidia := importlib.util.find_spec("nvidia"):
    _toolkit = Path(_nvidia.submodule_search_locations[0], "cu13")
    os.environ["XLA_FLAGS"] = (
        f"{os.environ.get('XLA_FLAGS', '')} --xla_gpu_cuda_data_dir={_toolkit}"
    )
