"""Builds the simulated devices if need be, and becomes `python ARGUMENTS` with them in it and in all that it starts."""

import hashlib
import importlib.metadata
import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

from tests.gpu.simulated import COUNT_VARIABLE, LIBRARY_VARIABLE

SOURCE = Path(__file__).with_name("device.cpp")
ROOT = SOURCE.parents[3]
GPUS = 4


def why_not():
    compiler = os.environ.get("CXX", "c++")
    if sys.platform != "linux":
        return "they need Linux"
    if (torch_folder() / "lib/libtorch_cuda.so").exists():
        return "they need a build of torch without CUDA"
    return None if shutil.which(compiler) else f"they need a C++ compiler, and there is no {compiler}"


def torch_folder():
    return Path(importlib.util.find_spec("torch").origin).parent


def build():
    torch = torch_folder()
    inputs = SOURCE.read_bytes() + f"{torch} {importlib.metadata.version('torch')}".encode()
    library = ROOT / f"build/simulated-gpus-{hashlib.sha256(inputs).hexdigest()[:16]}.so"
    if not library.exists():
        library.parent.mkdir(exist_ok=True)
        draft = library.with_suffix(f".{os.getpid()}")
        compiling = ["-std=c++20", "-O1", "-shared", "-fPIC", "-isystem", torch / "include", SOURCE, "-o", draft]
        linking = ["-L", torch / "lib", "-ltorch_cpu", "-lc10", f"-Wl,-rpath,{torch}/lib,-soname,libcuda.so.1"]
        subprocess.run([os.environ.get("CXX", "c++"), *compiling, *linking], check=True, timeout=600)
        draft.replace(library)
    return library


def main():
    if reason := why_not():
        print(f"SKIPPED the run on simulated GPUs: {reason}.", file=sys.stderr)
        sys.exit(1 if os.environ.get("LIGHTNING_FT_TESTS_NEVER_SKIP_GPU") else 0)
    paths = [ROOT / "tests/startup", ROOT, os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(map(str, filter(None, paths)))
    os.environ[LIBRARY_VARIABLE] = str(build())
    os.environ.setdefault(COUNT_VARIABLE, str(GPUS))
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    os.execv(sys.executable, [sys.executable, *sys.argv[1:]])


if __name__ == "__main__":
    main()
