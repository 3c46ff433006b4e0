//! The `optimizer` and `scheduler` sections, and schedules against values worked out by hand.

use serde_json::{Value, json};
use zeroshard::Config;
use zeroshard::config::Choice;
use zeroshard::lr_schedule::LrSchedule;
use zeroshard_kernels::{Hyper, Rule};

fn load(section: &str, name: &str, params: &str) -> zeroshard::Result<Config> {
    format!("{section}: {{type: '{name}', params: {{{params}}}}}").parse()
}

fn optimizer(name: &str, params: &str) -> Choice<Hyper> {
    load("optimizer", name, params).unwrap().settings().optimizer.clone().unwrap()
}

fn built_in_schedule(config: &Config) -> LrSchedule {
    match &config.settings().scheduler {
        Some(Choice::BuiltIn(schedule)) => schedule.clone(),
        other => panic!("{other:?}"),
    }
}

fn schedule(name: &str, params: &str) -> LrSchedule {
    built_in_schedule(&load("scheduler", name, params).unwrap())
}

fn torch<T>(name: &str, params: Value) -> Choice<T> {
    Choice::Torch { name: name.into(), params: serde_json::from_value(params).unwrap() }
}

#[test]
fn built_in_optimizers_take_deepspeeds_defaults() {
    let (betas, eps, bias_correction) = ([0.9, 0.999], 1e-8, true);
    let adam = |decoupled| Rule::Adam { betas, eps, decoupled, bias_correction };
    let lamb = Rule::Lamb {
        betas,
        eps,
        bias_correction,
        eps_inside_sqrt: false,
        min_coeff: 0.01,
        max_coeff: 10.0,
    };
    let plain =
        Rule::Adam { betas: [0.5, 0.999], eps: 0.0, decoupled: true, bias_correction: false };
    let sgd = Rule::Sgd { momentum: 0.9, dampening: 0.0, nesterov: true };
    let adagrad = Rule::Adagrad { eps: 1e-10, lr_decay: 0.0, initial_accumulator: 0.0 };
    for (name, params, lr, weight_decay, rule) in [
        ("Adam", "", 1e-3, 0.0, adam(true)),
        ("ADAM", "adam_w_mode: false, weight_decay: 0.1", 1e-3, 0.1, adam(false)),
        ("adamw", "adam_w_mode: false, lr: '2e-5', betas: auto", 2e-5, 0.0, adam(true)),
        ("FusedAdam", "torch_adam: true", 1e-3, 0.01, adam(true)),
        ("DeepSpeedCPUAdam", "torch_adam: true, adamw_mode: false", 1e-3, 0.0, adam(false)),
        ("AdamW", "torch_adam: true, weight_decay: 0, max_grad_norm: 0", 1e-3, 0.0, adam(true)),
        ("cpu_adam", "betas: [0.5, auto], eps: 0, bias_correction: False", 1e-3, 0.0, plain),
        ("SGD", "momentum: 0.9, nesterov: true", 1e-3, 0.0, sgd),
        ("Adagrad", "", 1e-2, 0.0, adagrad),
        ("Lion", "", 1e-3, 0.0, Rule::Lion { betas }),
        ("FusedLamb", "", 1e-3, 0.0, lamb),
    ] {
        let wanted = Choice::BuiltIn(Hyper { lr, weight_decay, rule });
        assert_eq!(optimizer(name, params), wanted, "{name}: {params}");
    }
}

#[test]
fn the_rest_goes_to_torch() {
    let params = json!({"lr": 0.1, "centered": true});
    assert_eq!(
        optimizer("RMSprop", "lr: '0.1', centered: True, eps: auto"),
        torch("RMSprop", params)
    );
    let params = json!({
        "lr": 1e-3, "betas": [0.9, 0.999], "eps": 1e-8, "weight_decay": 0.0,
        "amsgrad": true, "maximize": false,
    });
    assert_eq!(optimizer("Adam", "amsgrad: true, torch_adam: false"), torch("AdamW", params));
    let params = json!({
        "lr": 1e-3, "momentum": 0.0, "dampening": 0.0, "nesterov": false, "weight_decay": 0.0,
        "maximize": true,
    });
    assert_eq!(optimizer("sgd", "maximize: true"), torch("SGD", params));

    let config = load("scheduler", "StepLR", "step_size: 3, gamma: auto").unwrap();
    let config = config.fill(&[("scheduler.params.gamma", json!(0.5))]).unwrap();
    let params = json!({"step_size": 3, "gamma": 0.5});
    assert_eq!(config.settings().scheduler, Some(torch("StepLR", params)));
}

#[test]
fn bad_parameters_are_errors() {
    for (section, name, params, wanted) in [
        (
            "optimizer",
            "Adam",
            "lr: -1",
            "optimizer.params.lr is -1, but must be a number, 0 or more",
        ),
        ("optimizer", "Adam", "betas: [0.9, 1]", "two numbers from 0 to below 1"),
        ("optimizer", "Lion", "betas: [0.9]", "two numbers"),
        ("optimizer", "SGD", "nesterov: true", "set momentum above 0"),
        ("optimizer", "Lamb", "min_coeff: 11", "min_coeff 11 is above max_coeff 10"),
        ("optimizer", "Lamb", "amsgrad: true", "amsgrad = true is not supported"),
        ("optimizer", "Adam", "amsgrad: true, bias_correction: false", "can't be false"),
        ("optimizer", "Adam", "max_grad_norm: 1", "move the value to gradient_clipping"),
        ("optimizer", "RMSprop", "max_grad_norm: 1", "move the value to gradient_clipping"),
        ("optimizer", "OneBitLamb", "freeze_step: 9", "use \"Lamb\""),
        ("optimizer", "auto", "lr: 1", "optimizer.type is missing"),
        ("scheduler", "WarmupLR", "warmup_type: cosine", "one of log, linear"),
        ("scheduler", "WarmupDecayLR", "", "no default for scheduler.params.total_num_steps"),
        (
            "scheduler",
            "OneCycle",
            "cycle_min_lr: 0",
            "no default for scheduler.params.cycle_max_lr",
        ),
        ("scheduler", "LRRangeTest", "lr_range_test_step_size: 0", "1 or more"),
        ("scheduler", "WarmupLR", "last_batch_iteration: 7", "is not supported"),
    ] {
        let message = load(section, name, params).unwrap_err().to_string();
        assert!(message.contains(wanted), "{message}");
    }
}

#[test]
fn a_parameter_of_another_type_is_unknown() {
    let config =
        load("scheduler", "WarmupCosineLR", "total_num_steps: 9, warmup_min_lr: 0").unwrap();
    assert!(config.warnings()[0].ends_with("known key is scheduler.params.warmup_min_ratio"));
}

fn assert_close(got: impl Fn(u64) -> f64, wanted: &[f64], what: &str) {
    for (applied, wanted) in (0..).zip(wanted) {
        let got = got(applied);
        assert!((got - wanted).abs() < 1e-12, "{what}: after {applied} updates, {got} != {wanted}");
    }
}

#[test]
fn rates_match_values_worked_out_by_hand() {
    let linear = "warmup_type: linear, warmup_num_steps: 2";
    let cycle = "cycle_min_lr: 1, cycle_max_lr: 5, cycle_first_step_size";
    let range = "lr_range_test_min_lr: 1, lr_range_test_step_size: 2, lr_range_test_step_rate: 4";
    let cases: [(&str, String, &[f64]); _] = [
        ("WarmupLR", "warmup_num_steps: 4".into(), &[0., 0., 4., 4. * 3_f64.log2(), 8., 8., 8.]),
        ("warmuplr", "warmup_num_steps: 0".into(), &[0., 0., 8., 8.]),
        (
            "WarmupLR",
            format!("{linear}, warmup_min_lr: 1, warmup_max_lr: 3"),
            &[1., 1., 2., 3., 3.],
        ),
        (
            "WarmupDecayLR",
            format!("{linear}, total_num_steps: 6"),
            &[0., 0., 4., 8., 6., 4., 2., 0., 0.],
        ),
        (
            "WarmupDecayLR",
            format!("{linear}, total_num_steps: 1, warmup_min_lr: 2"),
            &[2., 2., 5., 2.],
        ),
        (
            "WarmupCosineLR",
            format!("{linear}, total_num_steps: 5, warmup_min_ratio: 0.25, cos_min_ratio: 0.5"),
            &[0., 2., 5., 7., 5., 4., 4.],
        ),
        ("OneCycle", format!("{cycle}: 2"), &[1., 3., 5., 3., 1., 1., 1.]),
        ("OneCycle", format!("{cycle}: 2, cycle_second_step_size: 0"), &[1., 3., 1., 1.]),
        (
            "OneCycle",
            format!("{cycle}: 4, cycle_first_stair_count: 2"),
            &[1., 1., 3., 3., 5., 3., 3., 1., 1.],
        ),
        (
            "OneCycle",
            format!("{cycle}: 1, decay_step_size: 2, decay_lr_rate: 2"),
            &[1., 5., 1., 0.5, 1. / 3.],
        ),
        ("LRRangeTest", range.into(), &[1., 3., 5., 7.]),
        ("LRRangeTest", format!("{range}, lr_range_test_staircase: true"), &[1., 1., 5., 5., 9.]),
    ];
    for (name, params, wanted) in cases {
        let schedule = schedule(name, &params);
        assert_close(|applied| schedule.at(applied, 0, 8.0).lr, wanted, &params);
        assert!(schedule.at(u64::MAX, 0, 8.0).lr.is_finite());
        assert!(schedule.name().eq_ignore_ascii_case(name));
    }
}

#[test]
fn one_cycle_moves_beta1_against_the_rate() {
    let params = "cycle_min_lr: 0, cycle_max_lr: 1, cycle_first_step_size: 2";
    let cycle =
        schedule("OneCycle", &format!("{params}, decay_step_size: 1, decay_mom_rate: 0.01"));
    let betas = |applied| cycle.at(applied, 0, 1.0).betas.unwrap();
    assert_close(|applied| betas(applied)[0], &[0.8, 0.85, 0.8, 0.85, 0.9, 0.909], "beta1");
    assert_close(|applied| betas(applied)[1], &[0.99; 6], "beta2");
    let fixed = schedule("OneCycle", &format!("{params}, cycle_momentum: false"));
    assert_eq!(fixed.at(1, 0, 1.0).betas, None);
}

#[test]
fn lists_give_each_group_its_rate() {
    let warmup = schedule("WarmupLR", "warmup_max_lr: [0.1, 0.2]");
    assert_eq!(warmup.check(2), Ok(()));
    assert_eq!([0, 1].map(|group| warmup.at(5000, group, 1.0).lr), [0.1, 0.2]);
    let message = warmup.check(3).unwrap_err().to_string();
    assert!(message.contains("warmup_max_lr is a list of 2, but the optimizer has 3"), "{message}");
    assert_eq!(warmup.to_string(), "WarmupLR: 0.0 to [0.1, 0.2] over 1000 steps (log)");
}

#[test]
fn an_auto_length_loads_but_must_be_filled() {
    let config = load("scheduler", "WarmupDecayLR", "total_num_steps: auto").unwrap();
    let message = built_in_schedule(&config).check(1).unwrap_err().to_string();
    assert!(message.contains("total_num_steps is \"auto\""), "{message}");
    let config = config.fill(&[("scheduler.params.total_num_steps", json!(9))]).unwrap();
    assert_eq!(built_in_schedule(&config), schedule("WarmupDecayLR", "total_num_steps: 9"));
}
