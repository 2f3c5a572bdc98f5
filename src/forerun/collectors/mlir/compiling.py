"""Compiles a program with IREE, and counts what LLVM made of it. Results are kept under FORERUN_HOME."""

import hashlib
import json
import re
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from forerun._paths import home, write_atomically
from forerun.collectors.timing import TooSlowError
from forerun.errors import ForerunError
from forerun.workloads.mlir.parsing import iree_version

FLAGS = (
    "--iree-hal-target-device=local",
    "--iree-hal-local-target-device-backends=llvm-cpu",
    "--pass-remarks-missed=regalloc",
    "--pass-remarks-analysis=asm-printer",
    # Neither changes the code.
    "--mlir-disable-threading",
    "--verify=false",
)
# IREE's own helpers have no place in the source, which tells the program's functions from them.
_REMARK = re.compile(r"^remark: (?!<unknown>).*?:\d+:\d+: (.*) in function", re.MULTILINE)


class Compiled(NamedTuple):
    module: bytes
    # For each distinct dispatch.
    instructions: list[int]
    spills: list[int]
    compile_s: float


def compiled(text: str, target: str, timeout_s: float) -> Compiled:
    """A failure is kept too, and a time-out until a longer time is allowed."""
    key = hashlib.sha256(json.dumps([text, target, FLAGS, iree_version()]).encode()).hexdigest()[:32]
    path, found = home() / "cache" / "modules" / key, None
    with suppress(OSError, ValueError, LookupError, TypeError):
        header, _, module = path.read_bytes().partition(b"\n")
        kept = json.loads(header)
        if kept["bytes"] == len(module) and kept.get("timeout_s", timeout_s) >= timeout_s:
            found = kept
    if found is None:
        found, module = _compile(text, target, timeout_s)
        with suppress(OSError):
            write_atomically(path, json.dumps(found | {"bytes": len(module)}).encode() + b"\n" + module)
    if "timeout_s" in found:
        raise TooSlowError(f"IREE did not compile it in {found['timeout_s']:g} s. Make the program smaller.")
    if "error" in found:
        raise ForerunError(f"IREE cannot compile it: {found['error']}. `forerun predict` does not need it to.")
    return Compiled(module, **found["counts"])


def _compile(text: str, target: str, timeout_s: float) -> tuple[dict[str, object], bytes]:
    from iree.compiler.tools.binaries import find_tool

    with tempfile.TemporaryDirectory() as folder:
        source, module = Path(folder) / "program.mlir", Path(folder) / "program.vmfb"
        source.write_text(text, encoding="utf-8")
        command = [find_tool("iree-compile"), *FLAGS, f"--iree-llvmcpu-target-cpu={target}", source.name, "-o", module]
        start_s = time.perf_counter()
        try:
            ended = subprocess.run(command, cwd=folder, capture_output=True, timeout=timeout_s, check=False)
        except subprocess.TimeoutExpired:
            return {"timeout_s": timeout_s}, b""
        said = ended.stderr.decode(errors="replace")
        if ended.returncode:
            error = re.search(r"error: (.*)", said)
            return {"error": error[1][:300] if error else f"it ended with status {ended.returncode}"}, b""
        return {"counts": counts_in(said) | {"compile_s": round(time.perf_counter() - start_s, 2)}}, module.read_bytes()


def counts_in(remarks: str) -> dict[str, list[int]]:
    """LLVM reports each loop too, so only the lines about whole functions count. A function's length comes last."""
    instructions, spills, spilled = [], [], 0
    for remark in _REMARK.findall(remarks):
        if found := re.match(r"(\d+) spills", remark):
            spilled = int(found[1])
        elif found := re.match(r"(\d+) instructions", remark):
            instructions.append(int(found[1]))
            spills.append(spilled)
            spilled = 0
    return {"instructions": instructions, "spills": spills}
