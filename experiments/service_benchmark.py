"""How a kernel behaves among other work: python -m experiments.service_benchmark"""

import statistics
import subprocess
import sys
import time

import numpy as np

import ray_msched as ms

SECONDS = 1.5


def mean_seconds(call, between=lambda: None):
    times, deadline = [], time.monotonic() + SECONDS
    while time.monotonic() < deadline:
        between()
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.mean(times)


def main():
    kernel = ms.build("matmul:m=256,n=256,k=256")
    a, b, c, d = (np.ones((256, 256), np.float32) for _ in range(4))

    def call():
        kernel(a, b, out=c)

    alone = mean_seconds(call)
    print(f"a 256³ matmul on {kernel.target}\nalone: {alone * 1e6:.0f} us")
    before = time.process_time()
    mean_seconds(call, lambda: time.sleep(max(0.0, 1e-3 - time.monotonic() % 1e-3)))
    print(f"one call a millisecond: {(time.process_time() - before) / SECONDS:.0%} of a core")
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            print(f"beside a busy process: {mean_seconds(call) / alone:.2f}× the time alone")
        finally:
            busy.kill()
    alternating = mean_seconds(call, lambda: np.matmul(a, b, out=d))
    print(f"alternating with np.matmul: {alternating / alone:.2f}× the time alone")


if __name__ == "__main__":
    main()
