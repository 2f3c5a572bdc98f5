"""The device catalogue, the names that resolve to it, and users' device files."""

import copy
import dataclasses
import hashlib
import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import TWIN_OF_4090 as EXAMPLE
from hypothesis import given, settings
from hypothesis import strategies as st

from forerun._util.paths import content_folder
from forerun.devices import PRECISIONS, Device, catalogue, find_device
from forerun.errors import ForerunError

EXPECTED = Device(
    name="my-gpu",
    kind="gpu",
    compute_capability="8.9",
    sm_count=128,
    clock_mhz=2520,
    memory_gib=24,
    bandwidth_gb_s=1008,
    l2_mib=72,
    power_w=450,
    peak_tflops={"fp32": 82.6, "tf32": 82.6, "fp16": 165.2, "bf16": 165.2},
)

FPGA_FILE = """name = "my-fpga"
kind = "fpga"
architecture = "7-series"
part = "xc7a35tcpg236-1"
lut = 20800
ff = 41600
dsp = 90
bram_18k = 100
"""

# FLOPs per SM or compute unit per clock, in the order of PRECISIONS; 0 where a precision is lacking.
RATES = {
    (128, 0, 128, 0, 0, 64): "p100",
    (256, 0, 256, 0, 0, 8): "p4 gtx1080ti titan-xp",
    (128, 0, 1024, 0, 0, 64): "v100-sxm-16gb v100-sxm-32gb v100-pcie-16gb v100-pcie-32gb titan-v",
    (128, 0, 1024, 0, 0, 4): "t4 titan-rtx",
    (128, 0, 512, 0, 0, 4): "rtx2080 rtx2080ti",
    (128, 1024, 2048, 2048, 0, 128): (
        "a30 a100-pcie-40gb a100-pcie-80gb a100-sxm-40gb a100-sxm-80gb a800-pcie-80gb a800-sxm-80gb"
    ),
    (256, 512, 1024, 1024, 0, 4): "a10 a40 rtx-a4000 rtx-a5000 rtx-a6000",
    (256, 256, 512, 512, 0, 4): "a10g rtx3060 rtx3070 rtx3080 rtx3080ti rtx3090 rtx3090ti",
    (256, 1024, 2048, 2048, 0, 0): (
        "jetson-orin-nano-4gb jetson-orin-nano-8gb jetson-orin-nano-super jetson-orin-nx-8gb jetson-orin-nx-16gb "
        "jetson-agx-orin-32gb jetson-agx-orin-64gb"
    ),
    (
        256,
        512,
        1024,
        1024,
        2048,
        4,
    ): "h20 l4 l40s rtx6000-ada rtx-pro-6000 rtx-pro-6000-max-q rtx-pro-6000-server",
    (256, 256, 512, 512, 1024, 4): (
        "l20 l40 rtx4060 rtx4060ti-8gb rtx4060ti-16gb rtx4070 rtx4070ti-super rtx4080 rtx4080-super rtx4090 "
        "rtx5060ti-8gb rtx5060ti-16gb rtx5070 rtx5070ti rtx5080 rtx5090"
    ),
    (256, 2048, 4096, 4096, 8192, 256): "h100-sxm h100-pcie h100-nvl h200 h200-nvl gh200-96gb gh200-144gb",
    (256, 2048, 4096, 4096, 8192, 4): "h800",
    (256, 4096, 8192, 8192, 16384, 128): "b200 gb200",
    (256, 4096, 8192, 8192, 16384, 4): "b300",
    (256, 0, 1024, 512, 0, 64): "mi100",
    (256, 0, 1024, 1024, 0, 256): "mi210 mi250",
    (256, 1024, 2048, 2048, 4096, 256): "mi300x mi325x",
    (256, 0, 4096, 4096, 8192, 128): "mi355x",
    (256, 0, 512, 512, 0, 0): "rx7900xtx",
}
RATES_BY_NAME = {name: rates for rates, names in RATES.items() for name in names.split()}
# NVIDIA quotes these cards' tensor peaks at a clock below the boost.
TENSOR_CLOCK_MHZ = {"h100-pcie": 1620, "h100-nvl": 1545, "h200-nvl": 1545, "b200": 1856, "b300": 1856, "gb200": 2008}
TENSOR_CLOCK_MHZ |= dict.fromkeys(("h100-sxm", "h200", "h800", "h20", "gh200-96gb", "gh200-144gb"), 1830)

GPUS = [device for device in catalogue() if device.kind == "gpu"]
every_device = pytest.mark.parametrize("device", catalogue(), ids=lambda device: device.name)


def save(folder: Path, payload: str | bytes) -> Path:
    path = folder / "mine.toml"
    path.write_bytes(payload.encode() if isinstance(payload, str) else payload)
    return path


def refusal(name_or_path: str | Path) -> str:
    with pytest.raises(ForerunError) as caught:
        find_device(name_or_path)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def test_catalogue_has_one_device_a_file_under_its_own_name():
    stems = sorted(path.stem for path in (content_folder("data") / "devices").glob("*.toml"))
    assert [device.name for device in catalogue()] == stems
    assert len(GPUS) >= 30
    assert set(RATES_BY_NAME) == {device.name for device in GPUS}


@pytest.mark.parametrize(
    ("name", "units", "memory", "bandwidth", "cache", "fp32", "fp16"),
    [
        ("t4", 40, 16, 320, 4, 8.1, 65),
        ("rtx3090", 82, 24, 936, 6, 35.6, 71.2),
        ("rtx4090", 128, 24, 1008, 72, 82.6, 165.2),
        ("rtx5090", 170, 32, 1792, 96, 104.8, 209.5),
        ("a100-pcie-80gb", 108, 80, 1935, 40, 19.5, 312),
        ("a100-sxm-40gb", 108, 40, 1555, 40, 19.5, 312),
        ("l4", 58, 24, 300, 48, 30.3, 121),
        ("l40s", 142, 48, 864, 96, 91.6, 362),
        ("h100-sxm", 132, 80, 3350, 50, 66.9, 989.4),
        ("b200", 148, 180, 7700, 126.5, 74.4, 2250),
        ("mi250", 104, 64, 1640, 8, 45.3, 181),
        ("mi300x", 304, 192, 5300, 256, 163.4, 1307.4),
    ],
)
def test_published_figures(name, units, memory, bandwidth, cache, fp32, fp16):
    device = find_device(name)
    assert (device.parallel_units, device.memory_gib) == (units, memory)
    assert (device.bandwidth_gb_s, device.cache_mib) == (bandwidth, cache)
    assert (device.peak_tflops["fp32"], device.peak_tflops["fp16"]) == (fp32, fp16)


@pytest.mark.parametrize("device", GPUS, ids=lambda device: device.name)
def test_peaks_are_units_times_rate_times_clock(device):
    expected = {}
    for precision, rate in zip(PRECISIONS, RATES_BY_NAME[device.name], strict=True):
        clock = device.clock_mhz
        if precision not in ("fp32", "fp64"):
            clock = TENSOR_CLOCK_MHZ.get(device.name, clock)
        if rate:
            expected[precision] = device.sm_count * rate * clock / 1e6
    assert dict(device.peak_tflops) == pytest.approx(expected, rel=0.02)


def test_every_gpu_states_its_link_one_way():
    links = {device.name: device.link_gb_s for device in GPUS}
    assert [links[name] for name in ("t4", "rtx4090", "a100-sxm-80gb", "h800", "h100-sxm")] == [16, 32, 300, 200, 450]
    assert all(0 < device.link_gb_s < device.bandwidth_gb_s for device in GPUS if not device.is_only_gpu)


def test_cards_of_reference_systems_state_their_nodes_network():
    networks = {device.name: device.network_gb_s for device in GPUS}
    names = ("v100-sxm-32gb", "a100-sxm-80gb", "h100-sxm", "b300", "h100-pcie", "rtx4090")
    assert [networks[name] for name in names] == [50, 200, 400, 800, None, None]


@pytest.mark.parametrize("device", GPUS, ids=lambda device: device.name)
def test_precisions_follow_the_compute_capability(device):
    assert (device.capability is not None) == (device.vendor == "NVIDIA")
    if device.capability:
        assert ("bf16" in device.peak_tflops) == (device.capability >= (8, 0))
        assert ("fp8" in device.peak_tflops) == (device.capability >= (8, 9))


@pytest.mark.parametrize(
    ("name", "gflops", "cache"),
    [("i9-10940x", 14 * 64 * 4.6, 19.25), ("i7-12700h", 6 * 32 * 4.7 + 8 * 16 * 3.5, 24)],
)
def test_cpus(name, gflops, cache):
    cpu = find_device(name)
    assert (cpu.kind, cpu.parallel_units, cpu.cache_mib, cpu.memory_gib) == ("cpu", 14, cache, None)
    assert dict(cpu.peak_tflops) == pytest.approx({"fp32": gflops / 1000}, rel=1e-3)


@every_device
def test_every_figure_has_a_source(device):
    numbers = {key for key, value in device.to_dict().items() if type(value) in (int, float)}
    assert set(device.sources) == set(device.figures()) >= numbers | set(device.peak_tflops)


@every_device
def test_no_two_devices_share_a_spelling(device):
    # Each spelling resolves to one device, so a shared one fails this for the other.
    for spelling in (device.name, device.label, *device.aliases):
        assert find_device(spelling) is device


@every_device
def test_device_survives_json_and_transfer(device):
    for twin in (
        Device(**json.loads(json.dumps(device.to_dict()))),
        pickle.loads(pickle.dumps(device)),
        copy.deepcopy(device),
    ):
        assert twin == device
        assert hash(twin) == hash(device)


def test_device_is_read_only():
    device = find_device("t4")
    with pytest.raises(dataclasses.FrozenInstanceError):
        device.sm_count = 1
    with pytest.raises(TypeError):
        device.peak_tflops["fp32"] = 1
    device.to_dict()["peak_tflops"]["fp32"] = 1
    assert device.peak_tflops["fp32"] == 8.1


@pytest.mark.parametrize(
    ("spelling", "name"),
    [
        ("RTX 4090", "rtx4090"),
        ("NVIDIA GeForce RTX 4090", "rtx4090"),
        ("4090", "rtx4090"),
        (" rtx_4090\n", "rtx4090"),
        ("GeForce RTX\N{TRADE MARK SIGN} 2080 Ti", "rtx2080ti"),
        ("NVIDIA A100-SXM4-80GB", "a100-sxm-80gb"),
        ("NVIDIA A100 80GB PCIe", "a100-pcie-80gb"),
        ("NVIDIA_A100-PCIE-40GB", "a100-pcie-40gb"),
        ("NVIDIA H100 80GB HBM3", "h100-sxm"),
        ("NVIDIA H100 Tensor Core GPU", "h100-sxm"),
        ("Tesla T4", "t4"),
        ("Tesla V100-PCIE-32GB", "v100-pcie-32gb"),
        ("NVIDIA RTX 6000 Ada Generation", "rtx6000-ada"),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", "rtx-pro-6000-server"),
        ("AMD Instinct MI250", "mi250"),
        ("Intel(R) Core(TM) i9-10940X CPU @ 3.30GHz", "i9-10940x"),
        ("12th Gen Intel(R) Core(TM) i7-12700H", "i7-12700h"),
        ("NVIDIA GeForce RTX 4060 Ti", "rtx4060ti-8gb"),
        ("rtx4060ti", "rtx4060ti-8gb"),
        ("RTX 4060 Ti 16 GB", "rtx4060ti-16gb"),
        ("NVIDIA GeForce RTX 4070 Ti SUPER", "rtx4070ti-super"),
        ("gh200", "gh200-96gb"),
        ("NVIDIA GH200 120GB", "gh200-96gb"),
        ("NVIDIA GH200 144G HBM3e", "gh200-144gb"),
        ("NVIDIA A800 80GB PCIe", "a800-pcie-80gb"),
        ("Radeon RX 7900 XTX", "rx7900xtx"),
        ("jetson-orin-nano", "jetson-orin-nano-8gb"),
        ("Jetson AGX Orin", "jetson-agx-orin-64gb"),
        ("Intel(R) Core(TM) Ultra 7 265KF", "ultra7-265kf"),
        ("Raspberry Pi 5", "raspberry-pi-5"),
        ("a100", "a100-sxm-80gb"),
        ("H100", "h100-sxm"),
        ("v100", "v100-sxm-16gb"),
        ("alveo-u250", "xcu250"),
        ("u250", "xcu250"),
        ("Xilinx Alveo U50", "xcu50"),
        ("pynq-z2", "xc7z020"),
        ("ZCU102", "xczu9eg"),
        ("xcvu9p-flga2577-2-e", "xcvu9p"),
        ("XCZU9EG-FFVC900-1LV-I", "xczu9eg"),
        ("xc7z020-clg484-1", "xc7z020"),
        ("7z020clg400-1", "xc7z020"),
        ("xc7z007sclg400-1", "xc7z007s"),
        ("xc7a100ticsg324-1L", "xc7a100t"),
        ("LFE5U-45F-8MG285I", "lfe5u-45f"),
    ],
)
def test_spellings(spelling, name):
    assert find_device(spelling).name == name


@pytest.mark.parametrize(
    "name",
    [
        *("RTX 4090 Laptop GPU", "RTX 3070 Ti", "RTX 4070 Ti", "RTX 4070 SUPER", "RTX 6000", "MI250X", "nvidia"),
        *("Jetson Nano", "Orin", "A800 40GB", "GB300", "RTX 4060 Laptop GPU", "RTX 3080 12GB", "RX 7900 XT"),
        *("xcu25-ffvc1760-2LV-e", "xcu500", "xczu7eg-ffvc1156-2-e", "xc7z010clg400-1", "LFE5U-12F-6BG381C"),
    ],
)
def test_a_different_chip_is_not_taken_for_its_namesake(name):
    assert "Unknown device" in refusal(name)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("rtx409", "Did you mean rtx4090"),
        ("NVIDIA GeForce RTX 3070 Ti", "Did you mean rtx3070"),
        ("a100-sxm-80", "Did you mean a100-sxm-80gb"),
        ("abacus", "forerun devices"),
        ("x" * 5000, "Unknown device"),
        ("a\0b", "Unknown device"),
        ("", "No device"),
        (None, "not NoneType"),
        ("CUDA:0", "write a TOML file"),
        ("absent.toml", "no such file"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_bad_names(name, words):
    assert words in refusal(name)


def test_one_name_reads_few_files_and_imports_nothing_heavy():
    script = (
        "import sys; from forerun.devices import find_device, lookup;"
        "find_device('NVIDIA GeForce RTX 4090'); find_device('NVIDIA H100 80GB HBM3');"
        "assert lookup._load.cache_info().currsize <= 10;"
        "assert not {'numpy', 'torch', 'rich'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_users_file(tmp_path, monkeypatch):
    path = save(tmp_path, EXAMPLE)
    monkeypatch.chdir(tmp_path)
    device = find_device(path)
    assert device == find_device(str(path)) == find_device("mine.toml") == EXPECTED
    assert (device.label, device.capability, device.cache_mib) == ("my-gpu", (8, 9), 72)
    assert not device.sources


def test_an_edited_file_is_read_again(tmp_path):
    find_device(str(save(tmp_path, EXAMPLE)))
    assert find_device(str(save(tmp_path, EXAMPLE.replace("= 24", "= 48")))).memory_gib == 48


def test_a_folder_does_not_hide_a_catalogue_name(tmp_path, monkeypatch):
    (tmp_path / "t4").mkdir()
    monkeypatch.chdir(tmp_path)
    assert find_device("t4").sm_count == 40


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_file_as_editors_save_it(tmp_path, encoding, newline):
    text = 'label = "Zoë\N{REGISTERED SIGN}"\n' + EXAMPLE
    path = save(tmp_path, text.replace("\n", newline).encode(encoding))
    assert find_device(path) == dataclasses.replace(EXPECTED, label="Zoë\N{REGISTERED SIGN}")


@pytest.mark.parametrize(
    ("old", "new"),
    [('"8.9"', "8.9"), ("= 128", "= 128.0"), ('"gpu"', '"GPU"'), (" = ", "\N{NO-BREAK SPACE}= ")],
)
def test_harmless_variations(tmp_path, old, new):
    assert find_device(save(tmp_path, EXAMPLE.replace(old, new))) == EXPECTED


def test_sources_are_gathered_by_figure(tmp_path):
    path = save(tmp_path, EXAMPLE + '[sources]\nsheet = ["fp32", "l2_mib"]\ndriver = ["l2_mib"]\n')
    assert find_device(path).sources == {"fp32": "sheet", "l2_mib": "sheet; driver"}


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("= 1008", "= 1008 GB/s", "`bandwidth_gb_s = 1008 GB/s` is not valid TOML"),
        ("fp32 = 82.6", "fp32 = 82,6", "line 11"),
        ('name = "my-gpu"\n', "", "name is missing"),
        ('"my-gpu"', "4090", "name is 4090. Write one line of text"),
        ("my-gpu", r"my\ngpu", "Write one line of text"),
        ('"gpu"', '"tpu"', 'Write "gpu", "cpu" or "fpga"'),
        ("power_w = 450", "lut = 53200", "lut does not apply to a GPU. Remove it"),
        ('"gpu"', '"cpu"', "compute_capability does not apply to a CPU"),
        ("sm_count", "core_count", "Use sm_count"),
        ("l2_mib = 72\n", "", "l2_mib is missing. Add a line such as l2_mib = 72"),
        ("fp32 = 82.6\n", "", "fp32 is missing"),
        ("bandwidth_gb_s", "bandwith_gbs", "Did you mean bandwidth_gb_s?"),
        ("[peak_tflops]", "[peak_flops]", "Did you mean peak_tflops?"),
        ("[peak_tflops]", "", "Move it under a [peak_tflops] line"),
        ("[peak_tflops]", "[[peak_tflops]]", "peak_tflops must be a table"),
        ('name = "my-gpu"', '[device]\nname = "my-gpu"', "nested under 'device'"),
        ("bf16 = 165.2", "l3_mib = 8", "l3_mib does not belong under [peak_tflops]"),
        ("bf16", "bfloat16", "Did you mean bf16"),
        ("bf16", "int4", "Use fp32, tf32"),
        ('"8.9"', '"sm_89"', 'Write it as in "8.9"'),
        ("= 128", '= "128"', "sm_count is '128'. Write a number"),
        ("= 128", "= true", "sm_count is True"),
        ("= 128", "= 127.5", "whole number"),
        ("= 128", "= 0", "sm_count is 0. Write a positive"),
        ("= 128", "= 0x" + "f" * 5000, "sm_count is too long"),
        ("= 450", "= -450", "leave the line out"),
        ("= 72", "= nan", "l2_mib is nan"),
        ("fp16 = 165.2", "fp16 = inf", "fp16 is inf"),
        ("= 128", "= 16384", "not CUDA cores"),
        ("= 2520", "= 2.52", "MHz, not GHz"),
        ("= 24", "= 24564", "GiB, not MiB"),
        ("= 1008", "= 1008e9", "GB/s, not TB/s, MB/s or bytes/s"),
        ("= 1008", "= 1.008", "GB/s, not TB/s"),
        ("= 72", "= 73728", "MiB, not KiB"),
        ("fp32 = 82.6", "fp32 = 82600", "TFLOPS, not GFLOPS"),
        ("fp32 = 82.6", "fp32 = 0.0826", "fp32 = 0.0826 is implausible"),
        ("fp16 = 165.2", "fp16 = 165200", "fp16 = 165200 is implausible"),
        ("power_w = 450", "host_gib = 22", "leaves the GPU too little"),
        ("power_w = 450", 'aliases = "mine"', "Write a list"),
        ("bf16 = 165.2", '[sources]\nfp32 = "sheet"', "must list figures"),
        ("bf16 = 165.2", '[sources]\nl2_mib = "sheet"', "must list figures"),
        ("bf16 = 165.2", '[sources]\nsheet = ["l2_mb"]', "Did you mean l2_mib?"),
    ],
    ids=lambda value: repr(value)[:24],
)
def test_bad_file_names_the_file_the_key_and_the_remedy(tmp_path, old, new, words):
    path = save(tmp_path, EXAMPLE.replace(old, new))
    message = refusal(path)
    assert str(path) in message
    assert words in message


@pytest.mark.parametrize(
    ("name", "architecture", "counts"),
    [
        ("xcu250", "ultrascale+", (1_728_000, 3_456_000, 12_288, 5376)),
        ("xcu50", "ultrascale+", (871_680, 1_743_360, 5952, 2688)),
        ("xczu7ev", "ultrascale+", (230_400, 460_800, 1728, 624)),
        ("xc7z020", "7-series", (53_200, 106_400, 220, 280)),
        ("lfe5u-85f", "ecp5", (83_640, 83_640, 156, 208)),
    ],
)
def test_fpga_capacities(name, architecture, counts):
    fpga = find_device(name)
    assert (fpga.kind, fpga.architecture, fpga.clock_mhz, fpga.has_data_sheet) == ("fpga", architecture, 200, True)
    assert (fpga.lut, fpga.ff, fpga.dsp, fpga.bram_18k) == counts
    assert list(fpga.figures()) == ["architecture", "part", "clock_mhz", "lut", "ff", "dsp", "bram_18k"]


def test_every_fpga_has_its_familys_proportions_and_answers_to_its_part_number():
    fpgas = [device for device in catalogue() if device.kind == "fpga"]
    assert len(fpgas) >= 15
    for fpga in fpgas:
        assert fpga.ff == fpga.lut * (1 if fpga.architecture == "ecp5" else 2)
        assert find_device(fpga.part) is fpga


def test_what_stored_ids_hash_of_a_gpu_has_not_changed():
    text = json.dumps([EXPECTED.to_dict(), EXPECTED.figures()])
    assert hashlib.sha256(text.encode()).hexdigest()[:16] == "f2cf184a6fd89f31"


def test_fixed_point_is_for_fpgas_alone():
    fpga = find_device("xcu250")
    fpga.require_precision("fixed<8,3>")
    fpga.require_precision("ufixed<4,0>")
    with pytest.raises(ForerunError, match=r"xcu250 is an FPGA and has no fp16\. .* --precision 'fixed<16,6>'"):
        fpga.require_precision("fp16")
    with pytest.raises(ForerunError, match=r"t4 has no fixed<8,3>\. Use --precision fp32, .* --device xcu250"):
        find_device("t4").require_precision("fixed<8,3>")


def test_fpgas_are_listed_in_a_table_of_their_own(forerun_cli):
    others, fpgas, _ = forerun_cli("devices").out.split("\n\n")
    assert "xc7z020" not in others and "rtx4090" not in fpgas
    assert "xc7z020 Zynq 7020 xc7z020clg400-1 53,200 106,400 220 280" in " ".join(fpgas.split())
    shown = forerun_cli("devices", "pynq-z2").out
    assert "(FPGA)" in shown and "rule4ml" in shown and "bandwidth" not in shown


def test_users_fpga(tmp_path):
    counts = {"lut": 20800, "ff": 41600, "dsp": 90, "bram_18k": 100}
    expected = Device(name="my-fpga", kind="fpga", architecture="7-series", part="xc7a35tcpg236-1", **counts)
    assert find_device(save(tmp_path, FPGA_FILE.replace("series", "Series"))) == expected
    assert find_device(save(tmp_path, FPGA_FILE + "clock_mhz = 40")).clock_mhz == 40


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"7-series"', '"agilex"', 'Write "ultrascale+", "7-series" or "ecp5"'),
        ('architecture = "7-series"', "", 'Add a line such as architecture = "7-series".'),
        ('part = "xc7a35tcpg236-1"', "", "part is missing"),
        ("cpg236-1", " (Artix)", "as the vendor's tool takes it"),
        ("dsp = 90", "", "dsp is missing. Add a line such as dsp = 220."),
        ("= 20800", "= 20.8", "(expected 2000 to 50000000). Give it in LUTs, not thousands"),
        ("= 90", "= 90.5", "whole number"),
        ("= 90", "= 0", "as in dsp = 220."),
        ("= 100", "= 1843200", "blocks of 18 Kb, not Kb or bits"),
        ("bram_18k", "bram", "Did you mean bram_18k?"),
        ("= 100", "= 100\nclock_mhz = 5", "a period in ns"),
        ("= 100", "= 100\nsm_count = 4", "sm_count does not apply to an FPGA. Remove it"),
        ("= 100", "= 100\n[peak_tflops]\nfp32 = 1", "[peak_tflops] does not apply to an FPGA"),
    ],
    ids=lambda value: repr(value)[:24],
)
def test_bad_fpga_file_names_the_key_and_the_remedy(tmp_path, old, new, words):
    assert words in refusal(save(tmp_path, FPGA_FILE.replace(old, new)))


def test_things_that_are_not_device_files(tmp_path):
    assert "folder" in refusal(tmp_path)
    assert "name is missing" in refusal(save(tmp_path, ""))
    assert "over 64 KiB" in refusal(save(tmp_path, "#" * 100_000))
    assert "not text" in refusal(save(tmp_path, b"PK\3\4\0\0\x81"))
    assert "not valid TOML" in refusal(save(tmp_path, "name = " + "[" * 20_000))
    assert "cannot be read" in refusal(tmp_path / ("x" * 5000))
    if hasattr(os, "mkfifo"):
        os.mkfifo(tmp_path / "pipe")
        assert "not a regular file" in refusal(tmp_path / "pipe")


@settings(derandomize=True, deadline=None, database=None)
@given(st.sampled_from(catalogue()), st.sampled_from(["", " ", "_", "-", "  "]), st.randoms())
def test_case_and_separators_do_not_matter(device, separator, random):
    name = "".join(random.choice([letter, letter.upper()]) for letter in device.name)
    assert find_device(name.replace("-", separator)) is device


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(
    st.integers(0, len(EXAMPLE)),
    st.integers(0, 12),
    st.binary(max_size=6) | st.text('0123456789.e-"[]{}=#\n', max_size=6).map(str.encode),
)
def test_a_damaged_file_gives_a_usable_device_or_one_message(tmp_path_factory, start, length, patch):
    raw = EXAMPLE.encode()
    path = save(tmp_path_factory.getbasetemp(), raw[:start] + patch + raw[start + length :])
    try:
        device = find_device(path)
    except ForerunError as error:
        assert str(path) in str(error)
        assert "\n" not in str(error)
    else:
        assert min(device.parallel_units, device.bandwidth_gb_s, device.peak_tflops["fp32"]) > 0
        json.dumps(device.to_dict(), allow_nan=False)
