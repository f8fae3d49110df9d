"""A process may exit, fork or be interrupted while one of its threads compiles."""

import os
import signal
import subprocess
import sys
import textwrap

import pytest

PRELUDE = """
import os, signal, threading, time
import kernjit

def spec(width):
    return {"op": "quantize", "x": {"dtype": "f32", "shape": [4, width]}, "recipe": "fbgemm_row"}

def many():
    return [spec(128 + width) for width in range(500)]

def wait_for_a_compile():
    while kernjit.counters(TARGET).misses == 0:
        time.sleep(0.001)
    time.sleep(0.02)

kernjit.counters(TARGET)
"""


@pytest.fixture(params=["cpu", "sm_90a"])
def run(request, tmp_path):
    if request.param == "cpu":
        request.getfixturevalue("cpu")

    def in_a_process(code):
        program = f"TARGET = {request.param!r}" + PRELUDE + textwrap.dedent(code)
        settings = os.environ | {"KERNJIT_CACHE_DIR": str(tmp_path)}
        command = [sys.executable, "-c", program]
        return subprocess.run(command, env=settings, capture_output=True, text=True, timeout=300, check=False)

    return in_a_process


def test_ctrl_c_ends_a_batch(run):
    done = run("""
        def interrupt():
            wait_for_a_compile()
            os.kill(os.getpid(), signal.SIGINT)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Thread(target=interrupt).start()
        try:
            kernjit.precompile(many(), TARGET, jobs=1)
        finally:
            kernjit.precompile([spec(1), spec(2), spec(3)], TARGET, jobs=1)
            print(kernjit.counters(TARGET).misses)
    """)
    assert done.returncode == -signal.SIGINT, done.stderr
    assert done.stderr.endswith("KeyboardInterrupt\n")
    assert 4 <= int(done.stdout) < 50  # The abandoned batch has stopped.


def test_exit_with_daemon_threads(run):
    done = run("""
        class Slow:
            def __del__(self, sleep=time.sleep):
                sleep(0.5)  # The threads meet an interpreter that is shutting down.

        def get_kernels():
            for one in many():
                kernjit.get_kernel(one, TARGET) if TARGET == "cpu" else kernjit.precompile(one, TARGET)

        threading.Thread(target=kernjit.precompile, args=(many(), TARGET), daemon=True).start()
        threading.Thread(target=get_kernels, daemon=True).start()
        wait_for_a_compile()
        os.slow = Slow()
    """)
    assert (done.returncode, done.stderr) == (0, "")


def test_a_child_compiles_what_its_parent_was_compiling(run):
    done = run("""
        get = kernjit.warmup if TARGET == "cpu" else kernjit.precompile
        threading.Thread(target=get, args=([spec(1), spec(2)], TARGET)).start()
        wait_for_a_compile()
        if os.fork() == 0:
            signal.alarm(120)
            os._exit(get([spec(1), spec(2), spec(3)], TARGET).kernels)
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """)
    assert (done.returncode, done.stdout) == (0, "3\n"), done.stderr
