"""The CUDA backend from Python: without a GPU, on the emulator, and as nvcc compiled it."""

import json
import os
import re
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
from checkpoints import SMOLLM

import reasoning_core as rc
from reasoning_core import _core

ROOT = Path(__file__).parents[2]
BUILD = ROOT / "build" / "native"
EMULATED_CORE = BUILD / "tests/cuda/libemulated_core.so"
KERNELS = BUILD / "csrc/backend/cuda/libcuda_kernels.a"
needs_toolkit = pytest.mark.skipif(not KERNELS.exists(), reason="needs nvcc and `make native`")

ON_EMULATOR = f"""
import importlib.util, json, sys, warnings
spec = importlib.util.spec_from_file_location("reasoning_core._core", {str(EMULATED_CORE)!r})
sys.modules[spec.name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules[spec.name])
import reasoning_core as rc
model = sys.argv[1]
"""


def on_emulator(code, model, **environment):
    """What `code` leaves in `result`, with the extension that is linked to the emulator."""
    command = [sys.executable, "-c", f"{ON_EMULATOR}{code}\nprint(json.dumps(result))", str(model)]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.filterwarnings("error")
def test_without_a_gpu_auto_is_the_cpu_and_cuda_says_why(tiny_folder):
    with rc.Generator(tiny_folder) as gen:
        assert gen.info().device == "cpu"
    with pytest.raises(rc.DeviceError, match=r"NVIDIA driver|no CUDA code") as raised:
        rc.Generator(tiny_folder, device="cuda")
    assert isinstance(raised.value, RuntimeError)


@needs_toolkit
def test_the_extension_has_the_kernels_and_needs_no_cuda_library():
    assert "no CUDA code" not in _core.machine_info()["why_no_gpu"]
    assert "cuda" not in subprocess.check_output(["ldd", _core.__file__], text=True)
    assert b"emulated GPU" not in Path(_core.__file__).read_bytes()


def compare_devices(model, prompt, tokens, **environment):
    code = f"""
result = {{}}
for device in ("cpu", "auto"):
    with rc.Generator(model, device=device, kv_cache="8MiB") as gen:
        done = gen.generate({prompt!r}, max_tokens={tokens}, temperature=0, ignore_eos=True)
        result[gen.info().device] = [list(done.token_ids), list(done.logprobs), done.text]
"""
    result = on_emulator(code, model, **environment)
    print(result)
    assert result["cuda:0"][0] == result["cpu"][0]
    assert result["cuda:0"][1] == pytest.approx(result["cpu"][1], abs=0.02)


@needs_toolkit
def test_a_checkpoint_gives_the_cpu_s_tokens_on_the_emulator(tiny_folder):
    compare_devices(tiny_folder, "A short prompt that goes past the end of a page.", 8)


@needs_toolkit
@pytest.mark.slow
def test_the_real_model_gives_the_cpu_s_tokens_on_the_emulator():
    compare_devices(SMOLLM, "The capital of France is", 8, EMULATOR_MEMORY_MIB="2048")


@needs_toolkit
def test_a_gpu_that_computes_wrongly_is_never_used(tiny_folder):
    code = """
with warnings.catch_warnings(record=True) as caught:
    result = [rc.Generator(model).info().device, str(caught[0].message), caught[0].filename]
try:
    rc.Generator(model, device="cuda")
except rc.DeviceError as error:
    result.append(str(error))
"""
    device, warning, where, error = on_emulator(code, tiny_folder, EMULATOR_MMA_GAIN="1.05")
    assert (device, where) == ("cpu", "<string>")
    assert "start-up check" in warning
    assert "start-up check" in error


def cuobjdump(*options):
    tools = [
        file.locate()
        for name in ("cuobjdump", "nvdisasm")
        for file in metadata.files(f"nvidia-cuda-{name}")
        if file.name == name
    ]
    environment = os.environ | {"NVDISASM_PATH": str(tools[1].parent)}
    return subprocess.check_output([tools[0], *options, KERNELS], env=environment, text=True)


@needs_toolkit
@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
def test_the_machine_code_uses_tensor_cores_and_spills_nothing(architecture):
    _, *functions = cuobjdump("-sass", "-arch", architecture).split("Function : ")
    heavy = [code for code in functions if re.match(r"\w*(attention|matmul)_kernel", code)]
    of_warpgroups = [code for code in heavy if re.match(r"\w*warpgroup_", code)]
    assert len(heavy) - len(of_warpgroups) == 18 + 6, "18 kinds of attention, and six tiles"
    assert bool(of_warpgroups) == (architecture == "sm_90")
    for code in heavy:
        wanted = {"HGMMA"} if code in of_warpgroups else {"HMMA", "LDSM", "LDGSTS"}
        assert wanted <= set(re.findall(r"\b[A-Z]+\b", code)), code[:200]
    for code in of_warpgroups:
        # If the compiler doubts that products may overlap, it waits after each one.
        assert code.count("WARPGROUP.DEPBAR") < code.count("HGMMA"), code[:200]
    for code in functions:
        assert not re.search(r"\b(LDL|STL)\b", code), code[:200]


@needs_toolkit
def test_there_is_ptx_for_later_gpus():
    portable = [path for path in ROOT.glob("csrc/**/*.cu") if "warpgroup" not in path.name]
    assert cuobjdump("--list-ptx").count("sm_90.ptx") == len(portable)


def test_only_two_headers_speak_to_the_gpu_directly():
    """Anything else would be code that the emulator does not run."""
    direct = re.compile(
        r"\basm\b|<<<|__shared__|__CUDA|threadIdx|__sync|__shfl|^#\s*if(?! CUDART)", re.M
    )
    sources = [path for path in (ROOT / "csrc/backend/cuda").rglob("*.*") if path.suffix != ".txt"]
    speakers = {path.name for path in sources if direct.search(path.read_text())}
    assert speakers == {"ptx.h", "ptx_sm90.h"}


def gpu_check(out, *arguments, root=ROOT):
    command = [sys.executable, root / "bench/gpu/check.py", "--out", out, *arguments]
    return subprocess.run(command, capture_output=True, text=True)


@needs_toolkit
def test_the_gpu_check_runs_on_the_emulator(tmp_path):
    parts = ["tests", "targets", "steps", "kernels", "models", "load"]
    done = gpu_check(tmp_path, "--built", BUILD, "--emulated", "--only", *parts)
    assert done.returncode == 0, done.stdout + done.stderr
    assert (tmp_path / "report.md").read_text() == done.stdout
    assert "tests: passed 1 cases" in done.stdout
    timed = dict(re.findall(r"^\| ([a-z-]+)[\d ]* \| ([\d.]+) ", done.stdout, re.M))
    assert len(timed) == 12
    assert min(map(float, timed.values())) > 0
    assert len(re.findall(r"\| (met|missed) \|", done.stdout)) == 4


def test_the_gpu_check_asks_for_the_headers_before_anything_else(tmp_path):
    shutil.copytree(ROOT / "bench/gpu", tmp_path / "bench/gpu")
    done = gpu_check(tmp_path / "out", root=tmp_path)
    assert (done.returncode, done.stdout) == (1, "")
    assert "make headers" in done.stderr


def fake_program(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


def test_the_gpu_check_keeps_its_results_through_a_fault_a_refusal_and_a_hang(
    tmp_path, monkeypatch
):
    fake_program(tmp_path / "bin/compute-sanitizer", "echo Error: Device not supported; exit 1")
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
    fake_program(
        tmp_path / "tests/cuda/emulated_gpu_bench",
        """echo name
        while read -r kind sizes; do
          case $kind in changing) exit 3;; prefill-beside) sleep 600;; esac
          echo 0.001
        done""",
    )
    parts = ["sanitizers", "steps", "load"]
    done = gpu_check(tmp_path, "--built", tmp_path, "--emulated", "--seconds=2", "--only", *parts)
    report = (tmp_path / "report.md").read_text()
    assert done.returncode == 1
    assert "sanitizers: skipped, since compute-sanitizer refuses" in report
    assert re.search(r"^changing .*FAILED, with status 3\n\| tiers .* 1000.0 ", report, re.M)
    assert re.search(r"^prefill-beside .*out of time\nNot run: prefill 40", report, re.M)
    assert "load: FAILED, out of time before it started" in report


@needs_toolkit
def test_the_gpu_s_programs_fail_without_one():
    bench = [BUILD / "bench/reasoning-gpu-bench", "1"]
    for command in ([BUILD / "tests/cuda/gpu_tests", "--test-case=a tap*"], bench):
        done = subprocess.run(command, input="", capture_output=True, text=True)
        assert done.returncode == 1
        assert "NVIDIA driver" in done.stdout + done.stderr
