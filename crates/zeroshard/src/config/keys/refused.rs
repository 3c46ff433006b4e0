//! The rows of the keys that would change results in a way that we lack.

use super::{COUNT, Key, key, refused};
use crate::config::kind::Kind::{Flag, OpenSection, OptIn, OptOut, Word};

const USE_16_BIT: &str = "remove it and set bf16.enabled or fp16.enabled";
const USE_STAGE_3: &str = "remove it and shard the model with zero_optimization.stage 3";
const ALWAYS_FP32: &str = "remove it, as master weights and summed gradients are fp32";
const UNQUANTIZED: &str = "remove it to train without quantization";
const IN_THE_LOADER: &str = "remove it and order or shorten the samples in your data loader";
const USE_OFFLOAD: &str = "remove it and use offload_optimizer alone";

#[rustfmt::skip]
pub static KEYS: &[Key] = &[
    key("tensor_parallel", OpenSection, "", ""),
    refused("tensor_parallel.autotp_size", COUNT, "1", USE_STAGE_3).old(&["tp_size"]),
    key("tensor_parallel.tp", OpenSection, "", ""),
    refused("tensor_parallel.tp.tp_size", COUNT, "1", USE_STAGE_3),
    key("pipeline", OpenSection, "", ""),
    refused("pipeline.stages", COUNT, "1", USE_STAGE_3),
    refused("model_parallel_size", COUNT, "1", USE_STAGE_3),
    refused("pipe_parallel_size", COUNT, "1", USE_STAGE_3),
    refused("sequence_parallel_size", COUNT, "1", "remove it and give each rank whole sequences"),
    refused("expert_parallel", OptIn, "false", USE_STAGE_3),

    refused("amp", OptIn, "false", USE_16_BIT),
    refused("msamp", OptIn, "false", USE_16_BIT),
    refused("fp16.fp16_master_weights_and_grads", Flag, "false", ALWAYS_FP32),
    refused("bf16.bf16_master_weights_and_grads", Flag, "false", ALWAYS_FP32),
    refused("bf16.bf16_optimizer_states", Flag, "false", "remove it and set zeroshard.optimizer_state to \"bf16\""),
    refused("data_types.param_dtype", Word(&["fp32", "bf16", "fp16"]), "", USE_16_BIT),
    refused("data_types.buffer_dtype", Word(&["fp32", "bf16", "fp16"]), "fp32",
        "remove it and cast the buffers yourself, as they keep their dtype"),
    refused("data_types.keep_in_fp32_modules", OptOut, "false",
        "remove it, or train the whole model in fp32"),

    refused("zero_optimization.zero_quantized_weights", Flag, "false", UNQUANTIZED),
    refused("zero_optimization.zero_quantized_nontrainable_weights", Flag, "false", UNQUANTIZED),
    refused("zero_optimization.zero_quantized_gradients", Flag, "false", UNQUANTIZED),
    refused("zero_optimization.zeropp_loco_param", OptOut, "false", UNQUANTIZED),
    refused("zero_optimization.zenflow", OptOut, "false", USE_OFFLOAD),
    refused("zero_optimization.reflow", OptOut, "false", USE_OFFLOAD),
    refused("quantize_training", OptIn, "false", UNQUANTIZED),
    refused("weight_quantization", OptOut, "false", UNQUANTIZED),
    refused("compression_training", OptIn, "false", "remove it and compress the trained model"),
    refused("eigenvalue", OptIn, "false", UNQUANTIZED),

    refused("gradient_allreduce_op", Word(&["mean", "sum"]), "mean",
        "remove it and multiply the loss by the number of ranks"),
    refused("managed_gradient_accumulation", Flag, "true",
        "remove it and mark each step with set_gradient_accumulation_boundary"),
    refused("sparse_attention", OptOut, "false", "remove it and choose the attention in the model"),
    refused("progressive_layer_drop", OptIn, "false", "remove it and skip layers in the model"),
    refused("curriculum_learning", OptIn, "false", IN_THE_LOADER),
    refused("data_efficiency", OptIn, "false", IN_THE_LOADER),
    refused("elasticity", OptIn, "false", "remove it and set train_batch_size"),
];
