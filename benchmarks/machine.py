"""Names the device, and measures the best rate at which it multiplies matrices."""

import argparse
import json
import platform
import re
import time
from importlib.metadata import version
from pathlib import Path

import torch


def matmul_flops_per_second(device: torch.device, dtype: torch.dtype) -> float:
    """The best of several sizes and bursts: a low estimate would flatter every contender."""
    on_gpu = device.type == "cuda"
    best = 0.0
    for side in (4096, 8192) if on_gpu else (512, 1024, 2048):
        left, right, product = torch.randn(3, side, side, device=device, dtype=dtype)
        products = 10 if on_gpu else 2048 // side
        deadline = time.perf_counter() + 1
        while (start := time.perf_counter()) < deadline:
            for _ in range(products):
                torch.mm(left, right, out=product)
            if on_gpu:
                torch.cuda.synchronize()
            best = max(best, products * 2 * side**3 / (time.perf_counter() - start))
    return best


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    cpuinfo = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return f"{name[1] if name else platform.machine()}, threads: {torch.get_num_threads()}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mixed_precision", choices=["no", "bf16"], default="no")
    parser.add_argument("--output", type=Path, required=True)
    args = parser.parse_args()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    dtype = torch.bfloat16 if args.mixed_precision == "bf16" else torch.float32
    machine = {
        "device": device_name(device),
        "versions": {name: version(name) for name in ("torch", "transformers", "accelerate")},
        "matmul_flops_per_second": matmul_flops_per_second(device, dtype),
    }
    args.output.write_text(json.dumps(machine))


if __name__ == "__main__":
    main()
