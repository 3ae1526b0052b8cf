"""`python -m tests.gpu.mock ARGUMENTS` runs `python ARGUMENTS` on the mock.

That Python needs a CUDA 13 build of torch, and the machine needs `cc` and `nm`.
"""

import hashlib
import importlib.util
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
MOCKED = r"(?:__cuda|cuda[A-Z]|cu[A-Z]|cublas|cudnn|nccl)\w+"


def calls_in_use(packages):
    """The names of all that torch and Triton may call in CUDA and its libraries."""
    libraries = ("torch_cuda", "c10_cuda", "torch_python", "caffe2_nvrtc")
    paths = [packages / f"torch/lib/lib{name}.so" for name in libraries]
    symbols = subprocess.check_output(["nm", "--dynamic", "--undefined-only", *paths], text=True)
    driver = (packages / "triton/backends/nvidia/include/cuda.h").read_text()
    return {*re.findall(rf" ({MOCKED})", symbols), *re.findall(r"\bcu[A-Z]\w+", driver)}


def build(packages):
    """The folder with the mock as `libcuda.so`, which is compiled if it is not there."""
    sources = sorted(HERE.glob("*.[ch]"))
    key = hashlib.sha256(b"".join([bytes(packages), *map(Path.read_bytes, sources)])).hexdigest()
    folder = Path(tempfile.gettempdir(), f"fstep-mock-gpu-{key[:12]}")
    if not (folder / "libcuda.so").exists():
        folder.mkdir(exist_ok=True)
        stub = "__attribute__((weak)) int {}(void) {{ return 0; }}\n"
        (folder / "stubs.c").write_text("".join(map(stub.format, sorted(calls_in_use(packages)))))
        includes = ("nvidia/cu13/include", "nvidia/cudnn/include", "triton/backends/nvidia/include")
        command = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"]
        command += [f"-I{packages / include}" for include in includes]
        command += [*HERE.glob("*.c"), folder / "stubs.c", "-o", folder / "libcuda.so.1"]
        subprocess.run(command, check=True)
        (folder / "libcuda.so").symlink_to("libcuda.so.1")
    return folder


def main():
    packages = Path(importlib.util.find_spec("torch").origin).parents[1]
    if not (packages / "nvidia/cu13").exists():
        sys.exit("The mock needs a CUDA 13 build of torch. `make test-mock-gpu` installs one.")
    folder = build(packages)
    # Caches of its own, so that nothing compiled for the mock reaches a real device.
    caches = Path(tempfile.gettempdir(), "fstep-mock-gpu-caches")
    settings = {
        "LD_PRELOAD": folder / "libcuda.so.1",
        "TRITON_LIBCUDA_PATH": folder,
        "TORCHINDUCTOR_CACHE_DIR": caches / "inductor",
        "TRITON_CACHE_DIR": caches / "triton",
        "TORCH_CUDNN_V8_API_DISABLED": 1,  # The older API is the one that the mock has.
        "TORCH_CUDNN_SDPA_DEPRIORITIZED": 1,  # cuDNN's attention needs the newer one.
    }
    environment = os.environ | {name: str(value) for name, value in settings.items()}
    os.execve(sys.executable, [sys.executable, *sys.argv[1:]], environment)


main()
