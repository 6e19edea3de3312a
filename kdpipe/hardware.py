"""What this machine offers to compute with."""

import os

import torch

from kdpipe.errors import InputError
from kdpipe.facts.models import Hardware

_THREADS = torch.get_num_threads()


def cpu_has(feature: str) -> bool:
    return bool(torch.cpu.get_capabilities().get(feature))


def detect() -> Hardware:
    automatic = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    device = os.environ.get("KDPIPE_DEVICE") or automatic
    if device not in ("cpu", automatic):
        raise InputError(f'KDPIPE_DEVICE is "{device}", and this machine offers {" or ".join({"cpu", automatic})}.')
    on_gpu = device == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    native = on_gpu or (device == "cpu" and cpu_has("avx512_bf16"))
    return Hardware(device, _THREADS, native and not os.environ.get("KDPIPE_FLOAT32"))
