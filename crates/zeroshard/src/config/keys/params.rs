//! The rows of the built-in optimizers' and schedules' parameters. The first row that applies wins.

use super::{COUNT, Key, POSITIVE, ignored, key, refused};
use crate::config::kind::Kind::{self, Betas, Flag, Number, PerGroup, Triple, Whole, Word};
use crate::config::kind::{BETA, FRACTION, NON_NEGATIVE, Range};

pub const OPTIMIZERS: &[&str] = &["Adam", "AdamW", "SGD", "Adagrad", "Lion", "Lamb", "Muon"];
pub const SCHEDULES: &[&str] =
    &["WarmupLR", "WarmupDecayLR", "WarmupCosineLR", "OneCycle", "LRRangeTest"];

const ADAMS: &[&str] = &["Adam", "AdamW"];
const ADAMS_AND_LAMB: &[&str] = &["Adam", "AdamW", "Lamb"];
const MUON: &[&str] = &["Muon"];
const WARMUPS: &[&str] = &["WarmupLR", "WarmupDecayLR", "WarmupCosineLR"];
const BOUNDED_WARMUPS: &[&str] = &["WarmupLR", "WarmupDecayLR"];
const CYCLE: &[&str] = &["OneCycle"];
const RANGE_TEST: &[&str] = &["LRRangeTest"];

const NUMBER: Kind = Number(NON_NEGATIVE);
const RATES: Kind = PerGroup(NON_NEGATIVE);

#[rustfmt::skip]
pub static KEYS: &[Key] = &[
    key("optimizer.params.lr", NUMBER, "1e-3", "The learning rate.")
        .only(&["Adam", "AdamW", "SGD", "Lion", "Lamb"]),
    key("optimizer.params.lr", NUMBER, "1e-2", "The learning rate.").only(&["Adagrad"]),
    key("optimizer.params.weight_decay", NUMBER, "0",
        "SGD, Adagrad and Adam without `adam_w_mode` add it to the gradient; the rest decouple it.")
        .only(OPTIMIZERS),
    key("optimizer.params.betas", Betas, "[0.9, 0.999]", "The decay rates of the moments.")
        .only(&["Adam", "AdamW", "Lion", "Lamb"]),
    key("optimizer.params.eps", NUMBER, "1e-8", "Added to the denominator.").only(ADAMS_AND_LAMB),
    key("optimizer.params.eps", NUMBER, "1e-10", "Added to the denominator.").only(&["Adagrad"]),
    key("optimizer.params.bias_correction", Flag, "true",
        "Correct the moments for starting at zero.").only(ADAMS_AND_LAMB),
    key("optimizer.params.adam_w_mode", Flag, "true", "Decouple the weight decay, as AdamW does.")
        .old(&["adamw_mode", "decoupled_weight_decay"]).only(&["Adam"]),
    key("optimizer.params.torch_adam", Flag, "false",
        "Take PyTorch's default for a decoupled `weight_decay`, 0.01.").only(ADAMS),
    key("optimizer.params.amsgrad", Flag, "false", "AMSGrad, run by PyTorch's optimizer.")
        .only(ADAMS),
    key("optimizer.params.maximize", Flag, "false", "Gradient ascent, run by PyTorch's optimizer.")
        .only(&["Adam", "AdamW", "SGD", "Adagrad"]),
    key("optimizer.params.momentum", NUMBER, "0", "The momentum factor.").only(&["SGD"]),
    key("optimizer.params.dampening", Number(FRACTION), "0",
        "The share of each gradient that is left out of the momentum.").only(&["SGD"]),
    key("optimizer.params.nesterov", Flag, "false",
        "Nesterov momentum; needs `momentum` and no `dampening`.").only(&["SGD"]),
    key("optimizer.params.lr_decay", NUMBER, "0",
        "Step t, from 0, divides the rate by 1 + t x this.").only(&["Adagrad"]),
    key("optimizer.params.initial_accumulator_value", NUMBER, "0",
        "Where the sum of squares starts.").only(&["Adagrad"]),
    key("optimizer.params.min_coeff", NUMBER, "0.01", "The lowest trust ratio.").only(&["Lamb"]),
    key("optimizer.params.max_coeff", NUMBER, "10", "The highest trust ratio.").only(&["Lamb"]),
    key("optimizer.params.eps_inside_sqrt", Flag, "false", "Add `eps` before taking the root.")
        .only(&["Lamb"]),
    key("optimizer.params.lr", NUMBER, "each half's own", "The rate of both Muon and its Adam.")
        .only(MUON),
    key("optimizer.params.muon_lr", NUMBER, "`lr`, or else 0.02",
        "The rate of matrices without \"embed\" or \"lm_head\" in their name.").only(MUON),
    key("optimizer.params.adam_lr", NUMBER, "`lr`, or else 3e-4", "Adam's rate, for the rest.")
        .only(MUON),
    key("optimizer.params.momentum", Number(BETA), "0.95", "Muon's momentum.").only(MUON),
    key("optimizer.params.nesterov", Flag, "true", "Nesterov momentum.").only(MUON),
    key("optimizer.params.ns_method", Word(&["gram", "standard"]), "gram",
        "The form of the Newton-Schulz iteration. They differ in speed and rounding.").only(MUON),
    key("optimizer.params.ns_steps", Whole(0, 99), "5", "Its steps.").only(MUON),
    key("optimizer.params.ns_coefficients", Triple,
        "[3.4445, -4.775, 2.0315]", "Its coefficients.").only(MUON),
    key("optimizer.params.adjust_lr_fn", Word(&["original", "match_rms_adamw", "spectral_unclamped"]),
        "original", "How a matrix's shape scales its rate, as in PyTorch.").only(MUON),
    key("optimizer.params.betas", Betas, "[0.9, 0.95]", "Adam's.").only(MUON),
    key("optimizer.params.eps", NUMBER, "1e-10", "Adam's.").only(MUON),
    key("optimizer.params.adam_w_mode", Flag, "true", "Adam decouples the weight decay.").only(MUON),
    ignored("optimizer.params.torch_adam", Flag).only(MUON),
    refused("optimizer.params.per_head_muon", Flag, "false",
        "remove it, or give each head a matrix of its own in a stacked weight").only(MUON),
    ignored("optimizer.params.adam_w_mode", Flag).only(&["AdamW"]),
    ignored("optimizer.params.fused", Flag).only(OPTIMIZERS),
    ignored("optimizer.params.foreach", Flag).only(OPTIMIZERS),
    ignored("optimizer.params.capturable", Flag).only(OPTIMIZERS),
    ignored("optimizer.params.set_grad_none", Flag).only(OPTIMIZERS),
    refused("optimizer.params.max_grad_norm", NUMBER, "0",
        "move the value to gradient_clipping at the top level"),
    refused("optimizer.params.amsgrad", Flag, "false", "remove it, or use Adam or AdamW")
        .only(&["SGD", "Adagrad", "Lion", "Lamb", "Muon"]),
    refused("optimizer.params.maximize", Flag, "false", "remove it and negate the loss")
        .only(&["Lion", "Lamb", "Muon"]),
    refused("optimizer.params.fp32_optimizer_states", Flag, "true",
        "remove it and set zeroshard.optimizer_state").only(OPTIMIZERS),

    key("scheduler.params.warmup_num_steps", COUNT, "1000",
        "The length of the warm-up; less than 2 counts as 2.").only(WARMUPS),
    key("scheduler.params.warmup_type", Word(&["log", "linear"]), "log",
        "The shape of the warm-up.").only(WARMUPS),
    key("scheduler.params.warmup_min_lr", RATES, "0", "The first rate, and the end of a decay.")
        .only(BOUNDED_WARMUPS),
    key("scheduler.params.warmup_max_lr", RATES, "the optimizer's rate", "The peak rate.")
        .only(BOUNDED_WARMUPS),
    key("scheduler.params.total_num_steps", COUNT, "",
        "The step at which the decay ends. Required.").only(&["WarmupDecayLR", "WarmupCosineLR"]),
    key("scheduler.params.warmup_min_ratio", Number(FRACTION), "0",
        "The start of the warm-up, as a share of the optimizer's rate.").only(&["WarmupCosineLR"]),
    key("scheduler.params.cos_min_ratio", Number(FRACTION), "1e-4",
        "The end of the decay, as a share of the optimizer's rate.").only(&["WarmupCosineLR"]),
    key("scheduler.params.cycle_min_lr", RATES, "", "The rate at both ends. Required.").only(CYCLE),
    key("scheduler.params.cycle_max_lr", RATES, "", "The peak rate. Required.").only(CYCLE),
    key("scheduler.params.cycle_first_step_size", POSITIVE, "2000", "Steps of the rise.")
        .only(CYCLE),
    key("scheduler.params.cycle_second_step_size", COUNT, "as for the rise", "Steps of the fall.")
        .only(CYCLE),
    key("scheduler.params.cycle_first_stair_count", COUNT, "0",
        "Stairs in the rise; 0 is a straight line.").only(CYCLE),
    key("scheduler.params.cycle_second_stair_count", COUNT, "as for the rise",
        "Stairs in the fall.").only(CYCLE),
    key("scheduler.params.decay_step_size", COUNT, "0",
        "Steps in one interval of decay after the cycle; 0 is no decay.").only(CYCLE),
    key("scheduler.params.decay_lr_rate", NUMBER, "0",
        "After d intervals, the rate is divided by 1 + d x this.").only(CYCLE),
    key("scheduler.params.cycle_momentum", Flag, "true",
        "Move beta1 against the rate, and set beta2 to 0.99.").only(CYCLE),
    key("scheduler.params.cycle_min_mom", PerGroup(BETA), "0.8", "beta1 at the peak.").only(CYCLE),
    key("scheduler.params.cycle_max_mom", PerGroup(BETA), "0.9", "beta1 at both ends.").only(CYCLE),
    key("scheduler.params.decay_mom_rate", NUMBER, "0",
        "After d intervals, beta1 is multiplied by 1 + d x this.").only(CYCLE),
    key("scheduler.params.lr_range_test_min_lr", RATES, "1e-3", "The first rate.").only(RANGE_TEST),
    key("scheduler.params.lr_range_test_step_size", POSITIVE, "2000", "Steps in one interval.")
        .only(RANGE_TEST),
    key("scheduler.params.lr_range_test_step_rate", NUMBER, "1",
        "The share of the first rate that each interval adds.").only(RANGE_TEST),
    key("scheduler.params.lr_range_test_staircase", Flag, "false",
        "Rise only at the end of an interval.").only(RANGE_TEST),
    refused("scheduler.params.last_batch_iteration", Number(Range(|_| true, "a number")), "-1",
        "remove it, as a schedule follows the engine's count of steps").only(SCHEDULES),
];
