"""DeepSpeed's modules, and for each of their names what it is here.

A row is ``module: name ...``, where the module is ours if it starts with a dot, and a name may be
``theirs=ours``.
"""

_ENGINE = "._engine.engine: DeepSpeedEngine=Engine"
_ACCELERATOR = "._deepspeed.accelerator: get_accelerator"
_ZERO = ".zero: Init GatheredParameters register_external_parameter"
_STATUS = "._params.marks: ZeroParamStatus"
_LOGGING = "._deepspeed.utils: logger log_dist"
_STATE = (
    "._deepspeed.full_state: safe_get_full_fp32_param safe_get_full_grad "
    "safe_get_full_optimizer_state safe_set_full_fp32_param safe_set_full_grad "
    "safe_set_full_optimizer_state"
)
_CHECKPOINTING = (
    "._deepspeed.checkpointing: checkpoint non_reentrant_checkpoint=checkpoint configure "
    "is_configured reset"
)
_ADAM = ".ops.adam: FusedAdam DeepSpeedCPUAdam"

MODULES: dict[str, list[str]] = {
    "": [
        "._engine.initialize: initialize add_config_arguments",
        "._ranks.distributed: init_distributed",
        _ENGINE,
        _ACCELERATOR,
        _LOGGING,
    ],
    "accelerator": [_ACCELERATOR],
    "accelerator.real_accelerator": [_ACCELERATOR],
    "checkpoint": [],
    "checkpoint.utils": ["._deepspeed.utils: clone_tensors_for_torch_save"],
    "checkpointing": [_CHECKPOINTING],
    # All else that it has is torch.distributed's.
    "comm": [
        "._ranks.distributed: init_distributed",
        "._deepspeed.utils: get_local_rank get_world_group",
    ],
    "launcher": [],
    "launcher.runner": ["._deepspeed.utils: DEEPSPEED_ENVIRONMENT_NAME"],
    "moe": [],
    "moe.utils": [
        "._deepspeed.utils: is_moe_param split_params_into_different_moe_groups_for_optimizer"
    ],
    "ops": [],
    "ops.adagrad": ["._deepspeed.optimizers: DeepSpeedCPUAdagrad"],
    "ops.adam": [_ADAM],
    "ops.lamb": ["._deepspeed.optimizers: FusedLamb"],
    "ops.lion": ["._deepspeed.optimizers: FusedLion DeepSpeedCPULion=FusedLion"],
    "runtime": [],
    "runtime.activation_checkpointing": [],
    "runtime.activation_checkpointing.checkpointing": [_CHECKPOINTING],
    "runtime.base_optimizer": ["._optim.optimizer: DeepSpeedOptimizer=Attached"],
    "runtime.engine": [_ENGINE],
    "runtime.lr_schedules": [
        "._deepspeed.lr_schedules: VALID_LR_SCHEDULES LRRangeTest OneCycle WarmupCosineLR "
        "WarmupDecayLR WarmupLR"
    ],
    "runtime.utils": ["._deepspeed.utils: see_memory_usage"],
    "runtime.zero": [_ZERO, _STATUS],
    "runtime.zero.offload_config": ["._engine.parking: OffloadDeviceEnum OffloadStateTypeEnum"],
    "runtime.zero.partition_parameters": [
        _ZERO,
        _STATUS,
        _ACCELERATOR,
        "._deepspeed.utils: is_zero_param zero_wrapper_for_fp_tensor_constructor",
        "torch: _orig_torch_arange=arange",
    ],
    "utils": [_LOGGING, _STATE, "._deepspeed.utils: set_z3_leaf_modules"],
    "utils.logging": [_LOGGING],
    "utils.tensor_fragment": [_STATE],
    "utils.zero_to_fp32": [
        "._deepspeed.zero_to_fp32: convert_zero_checkpoint_to_fp32_state_dict "
        "get_fp32_state_dict_from_zero_checkpoint load_state_dict_from_zero_checkpoint "
        "get_model_state_file get_optim_files main"
    ],
    "zero": [_ZERO, _STATUS],
    "zero.partition_parameters": [_ZERO, _STATUS],
}
