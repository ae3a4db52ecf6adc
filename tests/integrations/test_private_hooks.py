"""The private names in other libraries that keenvl imports, calls, overrides or patches.

A failure here means that a library has changed one: read the change, mend keenvl's use, and then update the entry.
"""

import importlib
import inspect
import pkgutil
import re
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from accelerate.hooks import ModelHook, add_hook_to_module
from peft import LoraConfig, get_peft_model
from torch import nn
from transformers import CONFIG_MAPPING, PROCESSOR_MAPPING, AutoModelForImageTextToText, Idefics3Config

from keenvl.engine.budget import peak_bytes
from keenvl.integrations.trl import TRL_WRAPPERS
from keenvl.modeling.layers.context import is_observed

GENERATION, MODEL = "transformers:GenerationMixin", "transformers:PreTrainedModel"
QUANTIZER, CONFIG = "transformers.quantizers:HfQuantizer", "transformers:PreTrainedConfig"
SFT = "trl.trainer.sft_trainer"

# Each function's parameters.
SIGNATURES = {
    f"{GENERATION}._assisted_decoding": "self input_ids logits_processor stopping_criteria generation_config "
    "synced_gpus streamer inputs_tensor assistant_model assistant_tokenizer tokenizer model_kwargs",
    f"{GENERATION}._get_candidate_generator": "self generation_config input_ids inputs_tensor logits_processor "
    "model_kwargs assistant_model target_tokenizer assistant_tokenizer",
    f"{GENERATION}._get_logits_processor": "self generation_config input_ids_seq_length encoder_input_ids "
    "prefix_allowed_tokens_fn logits_processor device model_kwargs negative_prompt_ids negative_prompt_attention_mask",
    f"{GENERATION}._get_stopping_criteria": "self generation_config stopping_criteria tokenizer",
    f"{GENERATION}._prefill": "self input_ids generation_config model_kwargs is_first_iteration",
    f"{GENERATION}._has_unfinished_sequences": "self this_peer_finished synced_gpus device",
    f"{GENERATION}._maybe_prepare_encoder_kwargs_for_generation": "self inputs_tensor model_kwargs model_input_name "
    "generation_config",
    f"{GENERATION}._prepare_cache_for_generation": "self generation_config model_kwargs generation_mode batch_size "
    "max_cache_length",
    f"{GENERATION}._prepare_generated_length": "self generation_config has_default_max_length has_default_min_length "
    "model_input_name input_ids_length inputs_tensor",
    f"{GENERATION}._prepare_generation_config": "self generation_config kwargs",
    f"{GENERATION}._prepare_position_ids_for_generation": "self inputs_tensor model_kwargs",
    f"{GENERATION}._prepare_special_tokens": "self generation_config kwargs_has_attention_mask device batch_size",
    f"{GENERATION}._sample": "self input_ids logits_processor stopping_criteria generation_config synced_gpus streamer "
    "model_kwargs",
    f"{GENERATION}._supports_logits_to_keep": "self",
    f"{GENERATION}._valid_auto_compile_criteria": "self model_kwargs generation_config",
    f"{MODEL}._check_and_adjust_attn_implementation": "self attn_implementation is_init_check allow_all_kernels",
    f"{MODEL}._check_and_adjust_experts_implementation": "self experts_implementation",
    f"{MODEL}._from_config": "config kwargs",
    f"{MODEL}._init_weights": "self module",
    f"{MODEL}._load_pretrained_model": "model state_dict checkpoint_files load_config expected_keys",
    f"{QUANTIZER}._dequantize": "self model dtype",
    f"{QUANTIZER}._process_model_after_weight_loading": "self model kwargs",
    f"{QUANTIZER}._process_model_before_weight_loading": "self model kwargs",
    f"{CONFIG}._decode_special_floats": "obj",
    "transformers:Pipeline._get_set_generation_params": "self generate_kwargs",
    "transformers:Pipeline._prepare_generate_kwargs": "self generate_kwargs overrides",
    "transformers:ProcessorMixin._resolve_chat_template": "self chat_template",
    "transformers:Seq2SeqTrainer.prediction_step": "self model inputs prediction_loss_only ignore_keys gen_kwargs",
    "transformers.modeling_utils:_get_resolved_checkpoint_files": "pretrained_model_name_or_path variant gguf_file "
    "use_safetensors user_agent is_remote_code transformers_explicit_filename download_kwargs tqdm_class",
    "transformers.utils.chat_template_utils:_compile_jinja_template": "chat_template",
    "transformers.utils.chat_template_utils:_get_template_variables": "chat_template",
    "torch.nn:Module._apply": "self fn recurse",
    "peft:PeftModel._get_base_model_class": "self is_prompt_tuning",
    "peft:IA3Model._check_target_module_feedforward": "ia3_config key",
    "peft.tuners.tuners_utils:BaseTuner._check_target_module_compatiblity": "self peft_config model target_name",
    "peft.tuners.tuners_utils:BaseTunerLayer._get_available_adapters": "self",
    "peft.utils.other:AuxiliaryTrainingWrapper._get_available_adapters": "self",
    "peft.tuners.tuners_utils:BaseTuner._check_target_module_exists": "peft_config key",
    f"{SFT}:SFTTrainer._prepare_dataset": "self dataset processing_class args packing formatting_func dataset_name",
    "trl:DPOTrainer._prepare_dataset": "self dataset processing_class args dataset_name",
    "trl:KTOTrainer._prepare_dataset": "self dataset processing_class args dataset_name",
    f"{SFT}:_tokenize": "processing_class input apply_chat_template_kwargs",
    f"{SFT}:create_model_from_path": "model_id architecture kwargs",
    f"{SFT}:get_training_chat_template": "processing_class tokenizer require_prefix_preservation",
    **{
        f"{module}:{path}": "self examples"
        for module, paths in TRL_WRAPPERS.items()
        for path in paths
        if path.endswith(".torch_call")
    },
}

# An override, a patch or an attribute has its effect only while the library still looks there. These are the places.
USES = {
    f"{GENERATION}.generate": "_get_logits_processor _get_stopping_criteria _mask_length _prepare_special_tokens "
    "_maybe_prepare_encoder_kwargs_for_generation _prepare_cache_for_generation _prepare_generated_length "
    "_prepare_position_ids_for_generation _supports_logits_to_keep",
    f"{GENERATION}._assisted_decoding": "_get_candidate_generator",
    f"{GENERATION}._prepare_special_tokens": "_bos_token_tensor _eos_token_tensor _pad_token_tensor",
    f"{GENERATION}._get_logits_processor": "_eos_token_tensor",
    f"{GENERATION}._sample": "_has_unfinished_sequences _prefill _valid_auto_compile_criteria get_compiled_call",
    f"{MODEL}.__init__": "_check_and_adjust_attn_implementation _check_and_adjust_experts_implementation "
    "_attn_implementation _experts_implementation",
    f"{MODEL}._initialize_weights": "_init_weights",
    f"{MODEL}._grouped_mm_can_dispatch": "_can_set_experts_implementation",
    f"{MODEL}._sdpa_can_dispatch": "_supports_sdpa",
    f"{MODEL}.can_record_outputs.fget": "_can_record_outputs",
    f"{MODEL}.from_pretrained": "_load_pretrained_model set_use_kernels",
    f"{MODEL}.get_expanded_tied_weights_keys": "_tied_weights_keys",
    f"{MODEL}.load_adapter": "_hf_peft_config_loaded _load_pretrained_model",
    f"{MODEL}.loss_function.fset": "_loss_function",
    f"{MODEL}.post_init": "_keep_in_fp32_modules_strict _no_split_modules _skip_keys_device_placement",
    f"{QUANTIZER}.dequantize": "_dequantize",
    f"{QUANTIZER}.postprocess_model": "_process_model_after_weight_loading",
    f"{QUANTIZER}.preprocess_model": "_process_model_before_weight_loading",
    f"{CONFIG}.__post_init__": "_commit_hash _name_or_path",
    f"{CONFIG}._get_config_dict": "_dict_from_json_file",
    "transformers:GenerationConfig.__init__": "_from_model_config",
    "transformers:GenerationConfig.from_pretrained": "_dict_from_json_file",
    "transformers.modeling_layers:GradientCheckpointingLayer.__init_subclass__": "_gradient_checkpointing_func",
    "transformers:pipeline": "_load_video_processor",
    "transformers.integrations.moe:grouped_mm_experts_forward": "_apply_gate _is_expert_parallel",
    "transformers.modeling_utils:_get_resolved_checkpoint_files": "get_checkpoint_shard_files",
    "torch.nn:Module.to": "_apply",
    "peft:LoraModel.add_weighted_adapter": "inject_adapter",
    "peft:PeftModel.load_adapter": "set_peft_model_state_dict",
    "peft:PeftModel.save_pretrained": "_get_base_model_class",
    "peft.auto:_BaseAutoPeftModel.from_pretrained": "check_import_allowlist",
    "peft.tuners.tuners_utils:BaseTuner.__init__": "inject_adapter",
    "peft.tuners.tuners_utils:BaseTuner.inject_adapter": "_check_target_module_compatiblity",
}


@pytest.mark.parametrize("path", SIGNATURES)
def test_a_function_keeps_its_parameters(path):
    assert list(inspect.signature(pkgutil.resolve_name(path)).parameters) == SIGNATURES[path].split()


@pytest.mark.parametrize("path", USES)
def test_the_library_still_looks_there(path):
    words = set(re.findall(r"\w+", inspect.getsource(pkgutil.resolve_name(path))))
    assert set(USES[path].split()) - words == set()


def test_generate_still_finds_its_loop_by_name():
    names = importlib.import_module("transformers.generation.utils").GENERATION_MODES_MAPPING
    assert (names["greedy_search"], names["sample"]) == ("_sample", "_sample")


def test_every_private_override_is_listed():
    listed = {re.split("[.:]", path)[-1] for path in SIGNATURES} | {*" ".join(USES.values()).split()}
    made_by_metaclasses = {"_abc_impl", "_backward_cls"}
    modules = [module for name, module in sys.modules.items() if re.match(r"keenvl\.(?!server)", name)]
    classes = [it for module in modules for it in vars(module).values() if isinstance(it, type)]
    overrides = {
        name
        for kind in classes
        if kind.__module__.startswith("keenvl.")
        for base in kind.__mro__
        if base.__module__.partition(".")[0] in ("transformers", "peft", "trl", "torch")
        for name in vars(kind).keys() & vars(base).keys()
        if re.match("_[a-z]", name)
    }
    assert "_sample" in overrides
    assert overrides - made_by_metaclasses - listed == set()


@pytest.mark.parametrize("mapping", [CONFIG_MAPPING, PROCESSOR_MAPPING, AutoModelForImageTextToText._model_mapping])
def test_a_registration_is_undone_through_extra_content(mapping):
    key = "idefics3" if mapping is CONFIG_MAPPING else CONFIG_MAPPING["idefics3"]
    ours = mapping[key]
    with mock.patch.dict(mapping._extra_content):
        del mapping._extra_content[key]
        assert mapping[key].__module__.startswith(Idefics3Config.__module__.rpartition(".")[0])
    assert mapping[key] is ours


# PEFT and accelerate


@pytest.fixture
def adapted():
    model = nn.Sequential(nn.Linear(3, 5), nn.Linear(5, 2))
    config = LoraConfig(r=2, target_modules=["0"], modules_to_save=["1"], init_lora_weights=False)
    model = get_peft_model(model, config)
    model.add_adapter("other", LoraConfig(r=2, target_modules=["0"], init_lora_weights=False))
    return model


def test_a_lora_layer_keeps_its_choice_of_adapter_in_two_attributes(adapted):
    layer, x = adapted.base_model.model[0], torch.randn(3)
    adapted.set_adapter("other")
    chosen = layer(x)
    with adapted.disable_adapter():
        assert (vars(layer)["_active_adapter"], vars(layer)["_disable_adapters"]) == (["other"], True)
    adapted.set_adapter("default")
    assert not torch.equal(layer(x), chosen)
    vars(layer)["_active_adapter"] = ["other"]
    assert torch.equal(layer(x), chosen)
    vars(layer)["_disable_adapters"] = True
    assert torch.equal(layer(x), layer.base_layer(x))


def test_a_saved_module_lists_the_adapters_that_have_a_copy(adapted):
    wrapper, x = adapted.base_model.model[1], torch.randn(5)
    nn.init.zeros_(wrapper.modules_to_save["default"].weight)
    assert set(vars(wrapper)["_adapters"]) == {"default"}
    assert not torch.equal(wrapper(x), wrapper.original_module(x))
    vars(wrapper)["_active_adapter"] = []
    assert torch.equal(wrapper(x), wrapper.original_module(x))


def test_peft_takes_a_parameters_shape_from_ds_shape():
    model = nn.Sequential(nn.Module())
    model[0].stack = nn.Parameter(torch.zeros(2, 3, 4))
    model[0].stack.ds_shape = (2, 3, 16)
    wrapper = get_peft_model(model, LoraConfig(target_modules=[], target_parameters=["0.stack"])).base_model.model[0]
    assert (type(wrapper).__module__, wrapper.parameter_name) == ("peft.tuners.lora.layer", "stack")
    assert (wrapper.num_experts, wrapper.in_features, wrapper.out_features) == (2, 16, 3)


def test_accelerate_binds_its_forward_with_a_partial_that_calls_old_forward():
    layer = add_hook_to_module(nn.Identity(), hook := ModelHook())
    assert (vars(layer)["_hf_hook"], layer.forward.args) == (hook, (layer,))
    layer._old_forward = torch.neg
    assert layer.forward.func(layer, torch.ones(())) == -1


# PyTorch


def test_addmm_activation_is_a_linear_layer_and_gelu():
    """A GPU's is the tanh form, and a CPU's the exact one, which is within 1e-3 of it."""
    x, layer = torch.randn(7, 5), nn.Linear(5, 3)
    with torch.no_grad():
        fused = torch._addmm_activation(layer.bias, x, layer.weight.T, use_gelu=True)
        torch.testing.assert_close(fused, F.gelu(layer(x), approximate="tanh"), atol=1e-3, rtol=0)


def test_foreach_zero_writes_through_views():
    store = torch.ones(2, 4)
    torch._foreach_zero_([store[:, 1:3]])
    assert store.tolist() == [[1, 0, 0, 1]] * 2


def test_foreach_copy_writes_through_views_and_foreach_mul_makes_new_tensors():
    store = torch.zeros(4)
    torch._foreach_copy_([store[1:3]], [torch.ones(2)])
    torch._foreach_mul([store], 1)[0].zero_()
    assert store.tolist() == [0, 1, 1, 0]


def test_flash_attention_takes_sequences_that_lie_end_to_end():
    names = [argument.name for argument in torch.ops.aten._flash_attention_forward.default._schema.arguments]
    expected = "query key value cum_seq_q cum_seq_k max_q max_k dropout_p is_causal return_debug_mask scale"
    assert names[:11] == expected.split()


def test_a_module_keeps_its_parts_and_hooks_in_these_dictionaries():
    model = nn.Sequential(layer := nn.Linear(2, 3, bias=False))
    assert (model._modules, layer._parameters) == ({"0": layer}, {"weight": layer.weight, "bias": None})
    assert not is_observed(layer)
    for register in (layer.register_forward_pre_hook, layer.register_forward_hook):
        with register(print):
            assert is_observed(layer)


def test_a_write_to_a_weight_changes_its_version():
    before = (weight := nn.Parameter(torch.ones(2)))._version
    with torch.no_grad():
        weight.mul_(2)
    assert weight._version > before


def test_a_dispatch_mode_tells_new_tensors_from_views_and_writes():
    x = torch.ones(256)
    assert peak_bytes(lambda: x.add_(1).view(16, 16) * 2) == x.nbytes


@pytest.mark.parametrize(
    ("name", "parameters"), [("getDevice", 0), ("getCurrentRawStream", 1), ("endAllocateToPool", 2)]
)
def test_cuda_bindings_keep_their_parameters(name, parameters):
    """From PyTorch's stubs, since they cannot be called without a GPU."""
    stubs = (Path(torch.__file__).parent / "_C" / "__init__.pyi").read_text(encoding="utf-8")
    assert re.search(rf"^def _cuda_{name}\(([^)]*)\)", stubs, re.MULTILINE)[1].count(":") == parameters
    assert torch.version.cuda is None or hasattr(torch._C, f"_cuda_{name}")
