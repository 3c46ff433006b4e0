//! The rows of the keys that have an effect, apart from optimizers' and schedules' parameters.

use super::{COUNT, Key, POSITIVE, ignored, key, section};
use crate::config::kind::Kind::{
    self, Any, Flag, Name, Number, OpenSection, Size, Text, Whole, Word,
};
use crate::config::kind::{NON_NEGATIVE, Range};

const BATCH: Kind = Whole(1, u32::MAX as u64);
const DEVICE: Kind = Word(&["none", "cpu", "nvme"]);
/// The upper bound keeps a deadline, now plus the timeout, from overflowing.
const WHOLE_OR_OFF: Range = Range(|x| x.fract() == 0.0, "a whole number");
const SECONDS: Range = Range(|x| x > 0.0 && x <= 1e9, "a number above 0, at most 1e9");
const JOB: &str = "DeepSpeedJobName";
const OFF_ON: [&str; 2] = ["false", "true"];

#[rustfmt::skip]
pub static KEYS: &[Key] = &[
    key("train_batch_size", BATCH, "derived", "Samples in one step, over all ranks."),
    key("train_micro_batch_size_per_gpu", BATCH, "derived",
        "Samples in one micro-batch on one rank."),
    key("gradient_accumulation_steps", BATCH, "derived, or else 1", "Micro-batches in one step."),
    key("gradient_clipping", Number(NON_NEGATIVE), "off",
        "The global L2 norm that gradients are clipped to; 0 is off."),
    key("dataloader_drop_last", Flag, "false", "The loader drops a last, short batch."),

    key("steps_per_print", Size, "never", "Rank 0 [logs](watching.md) a line after so many steps."),
    key("wall_clock_breakdown", Flag, "false", "Logs and curves show where a step's time goes."),
    section("tensorboard").switch("tensorboard.enabled", OFF_ON),
    key("tensorboard.enabled", Flag, "false", "Rank 0 writes curves for TensorBoard."),
    key("tensorboard.output_path", Name, ".", "The folder of the job's folder."),
    key("tensorboard.job_name", Name, JOB, "The job's folder."),
    section("csv_monitor").switch("csv_monitor.enabled", OFF_ON),
    key("csv_monitor.enabled", Flag, "false", "Rank 0 writes curves as CSV files."),
    key("csv_monitor.output_path", Name, ".", "The folder of the job's folder."),
    key("csv_monitor.job_name", Name, JOB, "The job's folder."),

    section("optimizer"),
    key("optimizer.type", Text, "", "The optimizer's name."),
    section("optimizer.params"),
    section("scheduler"),
    key("scheduler.type", Text, "", "The schedule's name."),
    section("scheduler.params"),

    section("fp16").switch("fp16.enabled", OFF_ON),
    key("fp16.enabled", Flag, "false", "Compute in fp16, with a loss scale."),
    key("fp16.auto_cast", Flag, "false", "With fp16, cast the model's float inputs to it."),
    key("fp16.loss_scale", Number(NON_NEGATIVE), "0",
        "A fixed loss scale, or 0 for a dynamic one."),
    key("fp16.initial_scale_power", Whole(0, 127), "16",
        "The dynamic scale starts at 2 to this power."),
    key("fp16.loss_scale_window", POSITIVE, "1000",
        "Clean steps in a row after which the scale doubles."),
    key("fp16.hysteresis", Whole(1, u32::MAX as u64), "2",
        "The overflow on which the scale first halves."),
    key("fp16.consecutive_hysteresis", Flag, "false", "Every clean step restores the hysteresis."),
    key("fp16.min_loss_scale", Number(NON_NEGATIVE), "1", "The lowest dynamic scale."),
    section("bf16").old(&["bfloat16"]).switch("bf16.enabled", OFF_ON),
    key("bf16.enabled", Flag, "false", "Compute in bf16."),
    key("torch_autocast", OpenSection, "", "").switch("torch_autocast.enabled", OFF_ON),
    key("torch_autocast.enabled", Flag, "false", "Forward runs under [`torch.autocast`](pytorch.md#sixteen-bits)."),
    key("torch_autocast.dtype", Text, "bf16", "Its dtype: bf16, or fp16 with a loss scale."),
    ignored("torch_autocast.lower_precision_safe_modules", Any),
    section("data_types"),
    key("communication_data_type", Text, "fp32",
        "The format in which the torch executor sums gradients over the ranks: fp32, bf16 or fp16."),

    section("zero_optimization").switch("zero_optimization.stage", ["0", "1"]),
    key("zero_optimization.stage", Whole(0, 3), "0",
        "What stays sharded: 0 nothing, 1 optimizer state, 2 also gradients, 3 also weights."),
    key("zero_optimization.reduce_bucket_size", Size, "5e8",
        "With the packed `tensor` layout, the most elements that travel together."),
    key("zero_optimization.overlap_comm", Flag, "true",
        "The torch executor communicates while it computes."),
    key("zero_optimization.mics_shard_size", Number(WHOLE_OR_OFF), "all ranks",
        "The same as `zeroshard.shard_size`; 0 or less is all ranks.").needs_stage(1),
    key("zero_optimization.stage3_prefetch_bucket_size", Size, "the largest unit, up to 5e7",
        "Elements that the torch executor gathers ahead of their use.")
        .old(&["prefetch_bucket_size"]).needs_stage(3),
    key("zero_optimization.stage3_param_persistence_threshold", Size, "1e5",
        "Parameters of at most this size stay whole on every rank.")
        .old(&["param_persistence_threshold"]).needs_stage(3),
    key("zero_optimization.stage3_model_persistence_threshold", Size, "no limit",
        "The most elements that stay whole by that rule.")
        .old(&["model_persistence_threshold"]).needs_stage(3),
    key("zero_optimization.stage3_gather_16bit_weights_on_model_save", Flag, "false",
        "Tells libraries to save the whole model. `save_16bit_model` always does.")
        .old(&["gather_16bit_weights_on_model_save", "stage3_gather_fp16_weights_on_model_save",
            "gather_fp16_weights_on_model_save"]).needs_stage(3),

    section("zero_optimization.offload_optimizer"),
    key("zero_optimization.offload_optimizer.device", DEVICE, "none",
        "The place asked for master weights, gradients and moments.").needs_stage(1),
    key("zero_optimization.offload_optimizer.pin_memory", Flag, "true",
        "Page-lock the host buffers that a GPU copies to and from.").needs_stage(1),
    key("zero_optimization.offload_optimizer.nvme_path", Text, "",
        "The folder that `nvme` requires.").needs_stage(1),
    key("zero_optimization.cpu_offload", Flag, "", "")
        .switch("zero_optimization.offload_optimizer.device", ["none", "cpu"]),
    section("zero_optimization.offload_param"),
    key("zero_optimization.offload_param.device", DEVICE, "none",
        "The place asked for weight shards.").needs_stage(3),
    key("zero_optimization.offload_param.pin_memory", Flag, "true",
        "As for the optimizer.").needs_stage(3),
    key("zero_optimization.offload_param.nvme_path", Text, "",
        "As for the optimizer.").needs_stage(3),
    key("zero_optimization.cpu_offload_param", Flag, "", "").old(&["cpu_offload_params"])
        .switch("zero_optimization.offload_param.device", ["none", "cpu"]),

    section("zeroshard"),
    key("zeroshard.layout", Word(&["flat", "tensor", "whole"]), "flat",
        "Cut each unit evenly, cut each parameter by itself, or deal out whole parameters."),
    key("zeroshard.shard_size", POSITIVE, "all ranks",
        "State is cut over this many neighbouring ranks, and [copied](machines.md#hybrid-sharding) across such groups.")
        .needs_stage(1),
    key("zeroshard.optimizer_state", Word(&["fp32", "bf16", "8bit"]), "fp32",
        "How the built-in optimizers [keep their moments](optimizers.md#small-moments)."),
    key("zeroshard.pack", Flag, "true",
        "With the `tensor` layout, a unit's pieces travel together."),
    key("zeroshard.transport", Word(&["auto", "shm", "torch", "mpi"]), "auto",
        "The transport asked for: shared memory, torch.distributed or MPI."),
    key("zeroshard.reproducible", Flag, "false",
        "Summing gradients out of (micro-step, rank) order is an error."),
    key("zeroshard.memory_limit", COUNT, "what is free",
        "Bytes of host memory that the ranks on one machine may plan to take; 0 is no check."),
    key("zeroshard.timeout_s", Number(SECONDS), "600", "Seconds that a rank waits for the others."),
    key("zeroshard.rescue", Text, "",
        "A folder that gets the last finished step [when the job fails](failures.md#rescue) or gets SIGTERM."),
    key("zeroshard.max_skipped_steps", COUNT, "10",
        "Steps in a row that may be skipped for a cause that the loss scale can't cure."),

    section("zeroshard.fp8").switch("zeroshard.fp8.enabled", OFF_ON),
    key("zeroshard.fp8.enabled", Flag, "false", "Linear layers compute from [FP8](fp8.md) values."),
    key("zeroshard.fp8.recipe", Word(&["delayed", "current"]), "delayed",
        "Scale by the amaxes of earlier micro-steps, or by the tensor's own."),
    key("zeroshard.fp8.format", Word(&["hybrid", "e4m3"]), "hybrid",
        "Gradients are E5M2, or E4M3 like inputs and weights."),
    key("zeroshard.fp8.margin", Whole(0, 32), "0", "Delayed scales are divided by 2 to this power."),
    key("zeroshard.fp8.amax_history_len", Whole(1, 1 << 16), "1024",
        "Micro-steps whose amaxes are kept."),
    key("zeroshard.fp8.amax_compute_algo", Word(&["max", "most_recent"]), "max",
        "A delayed scale follows the largest amax of the history, or the last."),
    key("zeroshard.fp8.reduce_amax", Flag, "true", "Amaxes are the largest over all ranks."),
];
