"""Model names, configs, Python files, saved graphs and the hub."""

import json
import sys

import pytest
import torch
from helpers import AMPERE, TINY_LLAMA, capture, kinds
from huggingface_architectures import CONFIGS

import forerun
from forerun import ForerunError
from forerun.workloads.core.settings import Settings
from forerun.workloads.formulas import count_flops, count_work, resolve_call
from forerun.workloads.frontends import resolve_source
from forerun.workloads.frontends.huggingface import HuggingFaceSource

SLOW_TO_CAPTURE = {"MambaForCausalLM", "DeepseekV3ForCausalLM"}


@pytest.mark.parametrize("name", sorted(CONFIGS.keys() - SLOW_TO_CAPTURE))
def test_hugging_face_architectures_are_captured_with_a_formula_for_every_operator(name):
    graph = HuggingFaceSource(name, CONFIGS[name]).capture(Settings(batch=2), AMPERE)
    assert [op.kind for op in graph.ops if count_work(resolve_call(graph, op)).op_class == "unknown"] == []
    # Every weight but the embeddings and idle experts meets at least one token.
    assert count_flops(graph) > 2 * graph.step.parameters


@pytest.mark.parametrize(
    ("model", "parameters", "gflops"),
    [
        ("timm:resnet50", 25_557_032, 8.178),
        ("timm:resnet50.a1_in1k", 25_557_032, 8.178),
        ("timm:vit_base_patch16_224", 86_567_656, 35.128),
        ("torchvision:inception_v3", 27_161_264, 11.426),
        ("torchvision:r3d_18", 33_371_472, 81.393),
    ],
)
def test_zoo_models_run_on_their_own_input_size(model, parameters, gflops):
    graph = capture(model)
    assert graph.step.parameters == parameters
    assert count_flops(graph) / 1e9 == pytest.approx(gflops, abs=0.001)


def test_reparameterising_folds_the_training_branches():
    assert capture("timm:mobileone_s0", reparameterize=True).step.parameters == 2_078_504


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("timm:resnet5o", "Did you mean resnet50"),
        ("torchvision:vgg_16", "Did you mean vgg16"),
        ("resnet50", "Did you mean timm:resnet50"),
        ("tim:resnet50", "Did you mean timm:resnet50"),
        ("google/vit-base", "Did you mean hf:google/vit-base"),
        ("timm:hf-hub:timm/resnet18.a1_in1k", "timm has no model"),
        ("hf:../../secrets", "not a hub repository's name"),
        ("missing.py:build", "no file missing.py"),
        ("missing/config.json", "No such file"),
        (42, "Cannot predict a int"),
    ],
)
def test_an_unknown_model_gets_a_suggestion(model, message):
    with pytest.raises(ForerunError, match=message):
        capture(model)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"model_type": "llama",}', "not valid JSON.*line 1"),
        ("", "not valid JSON"),
        ("[1]", "neither 'model_type' nor 'architectures'"),
        ("[" * 5000 + "]" * 5000, "nests over 16"),
        (" " * 2**23, "over 4 MiB"),
        ('{"architectures": ["LamaForCausalLM"]}', "Did you mean LlamaForCausalLM"),
        ('{"architectures": ["pipeline"]}', "transformers does not have"),
        (json.dumps(TINY_LLAMA | {"hidden_size": "wide"}), "Cannot build.*hidden_size"),
        (json.dumps(TINY_LLAMA | {"num_hidden_layers": 10**7}), "from 0 to 4,096"),
    ],
    ids=lambda value: value[:30],
)
def test_a_broken_config_names_its_fault(tmp_path, text, message):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(ForerunError, match=message):
        capture(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_reads_like_a_clean_one(tmp_path, encoding):
    (tmp_path / "config.json").write_text(json.dumps(TINY_LLAMA, indent=1), encoding, newline="\r\n")
    assert capture(tmp_path / "config.json", seq=4).step.parameters == 210_240


def test_code_beside_a_config_is_never_run(tmp_path):
    (tmp_path / "modeling_own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    remote = {"auto_map": {"AutoConfig": "modeling_own.C", "AutoModelForCausalLM": "modeling_own.M"}}
    (tmp_path / "config.json").write_text(json.dumps(remote | {"architectures": ["M"], "model_type": "own"}))
    with pytest.raises(ForerunError, match="needs code from the hub"):
        capture(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(TINY_LLAMA | remote | {"_attn_implementation": "some/kernel"}))
    graph = capture(tmp_path, seq=4)
    assert "never run" in graph.warnings[0]
    assert kinds(graph)["_scaled_dot_product_flash_attention"] == 2
    assert not (tmp_path / "ran").exists()


def test_what_a_config_asks_for_and_is_not_modelled_is_reported(tmp_path):
    extras = {"quantization_config": {"bits": 4}, "max_position_embeddings": 16}
    (tmp_path / "config.json").write_text(json.dumps(TINY_LLAMA | extras))
    quantised, too_long = capture(tmp_path, seq=32).warnings
    assert "unquantised" in quantised and "beyond the config's 16 positions" in too_long


def test_a_python_file_sees_edits_to_its_neighbours(tmp_path):
    (tmp_path / "net.py").write_text("import torch, sizes\ndef build(): return torch.nn.Linear(4, sizes.WIDTH)")
    for width in (3, 7):
        (tmp_path / "sizes.py").write_text(f"WIDTH = {width}")
        assert capture(f"{tmp_path}/net.py:build", input="4").step.parameters == 5 * width


def test_a_python_file_allocates_no_weights(tmp_path):
    (tmp_path / "net.py").write_text("from torch import nn\nmodel = nn.Linear(2**20, 2**20)")
    assert capture(f"{tmp_path}/net.py:model", input="1048576").step.parameter_bytes > 4 * 2**40


@pytest.mark.parametrize(
    ("code", "name", "message"),
    [
        ("def build(): pass", "biuld", "Did you mean build"),
        ("def build(): return 3", "build", "returned int"),
        ("def build(:", "build", "SyntaxError"),
        ("import not_installed_here", "build", "No module named 'not_installed_here'"),
        ("raise SystemExit(3)", "build", "SystemExit"),
        ("import torch\ndef build(): return torch.nn.ReLU()", "build", "--input 3x224x224"),
    ],
)
def test_a_broken_python_file_names_its_fault(tmp_path, code, name, message):
    (tmp_path / "net.py").write_text(code)
    with pytest.raises(ForerunError, match=message):
        capture(f"{tmp_path}/net.py:{name}")


def test_a_saved_graph_refuses_settings_that_it_cannot_follow(tmp_path):
    graph, path = capture("timm:test_vit", batch=4), tmp_path / "vit.graph.json.gz"
    graph.save(path)
    assert capture(path, batch=4, runtime="compiled") == graph
    with pytest.raises(ForerunError, match="--batch was fixed"):
        forerun.predict(path, device="a100", batch=8)


@pytest.mark.parametrize("statement", ["from .blocks import block", "from project.nets.blocks import block"])
def test_a_python_file_inside_a_package_imports_as_it_would_there(tmp_path, statement):
    folder = tmp_path / "project" / "nets"
    folder.mkdir(parents=True)
    for package in (folder, folder.parent):
        (package / "__init__.py").touch()
    (folder / "blocks.py").write_text("import torch\ndef block():\n    return torch.nn.Linear(8, 4)\n")
    (folder / "net.py").write_text(f"{statement}\nimport torch\ntorch.set_float32_matmul_precision('high')\n")
    assert capture(f"{folder}/net.py:block", input="8").step.parameters == 36
    assert "project" not in sys.modules and torch.get_float32_matmul_precision() == "highest"


def test_sizes_that_a_config_leaves_to_the_library_are_listed(tmp_path):
    config = {key.replace("num_hidden", "num_hiden"): value for key, value in TINY_LLAMA.items()}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert "transformers' defaults: num_hidden_layers 32." in capture(tmp_path, seq=8).assumptions[0]


@pytest.mark.parametrize(
    ("config", "seq", "message"),
    [
        (TINY_LLAMA | {"num_key_value_heads": 3}, 8, "check that its sizes fit"),
        ({"model_type": "bert", "num_hidden_layers": 1}, 4096, "has 512 positions: lower --seq"),
        ({"architecture": "resnet18"}, None, "Ask about timm:resnet18"),
    ],
)
def test_a_config_that_cannot_run_is_blamed_for_the_right_thing(tmp_path, config, seq, message):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ForerunError, match=message):
        capture(tmp_path, seq=seq)


@pytest.mark.parametrize(
    ("name", "twin"),
    [
        ("mnasnet1_0", "mnasnet_100"),
        ("mobilenet_v2", "mobilenetv2_100"),
        ("mobilenet_v3_large", "mobilenetv3_large_100"),
        ("resnext50_32x4d", "resnext50_32x4d"),
        ("densenet121", "densenet121"),
        ("vgg16_bn", "vgg16_bn"),
        ("inception_v3", "inception_v3"),
        ("swin_t", "swin_tiny_patch4_window7_224"),
        ("swin_v2_t", "swinv2_tiny_window8_256"),
        ("maxvit_t", "maxvit_tiny_tf_224"),
        ("vit_b_16", "vit_base_patch16_224"),
        ("efficientnet_v2_s", "tf_efficientnetv2_s"),
    ],
)
def test_a_torchvision_model_is_in_the_family_of_its_timm_twin(name, twin):
    assert resolve_source(f"torchvision:{name}").family() == resolve_source(f"timm:{twin}").family()
