//! A recomputed block repeats its random numbers. Burn has one generator for a whole process, so
//! this test has a process to itself.

use burn::nn::{DropoutConfig, Initializer, LinearConfig};
use burn::tensor::{Device, Tensor};
use zeroshard_burn::{Config, Engine, World};

#[test]
fn dropout_is_the_same_whether_blocks_are_kept_or_recomputed() {
    let train = |stage: u8| {
        let config = r#"{"optimizer": {"type": "SGD"}, "zero_optimization": {"stage3_param_persistence_threshold": 0}}"#;
        let config =
            config.parse::<Config>().unwrap().with("zero_optimization.stage", stage).unwrap();
        let device = Device::flex().autodiff();
        device.seed(7);
        let linear =
            LinearConfig::new(32, 32).with_initializer(Initializer::Constant { value: 0.03 });
        let layers = [0, 1].map(|_| (linear.init(&device), DropoutConfig::new(0.5).init()));
        let mut engine = Engine::new(layers, &config, &World::from_env().unwrap()).unwrap();
        let masks = [0, 1].map(|_| {
            let input = Tensor::<2>::ones([2, 32], &device);
            let output = engine.forward(|layers, pass| {
                let x = pass.block(&layers[0], (), move |(linear, drop), ()| {
                    drop.forward(linear.forward(input.clone()))
                });
                pass.block(&layers[1], x, |(linear, drop), x| drop.forward(linear.forward(x)))
                    .into_tensor()
            });
            let output = output.unwrap();
            engine.backward(output.clone().mean()).unwrap();
            engine.step().unwrap();
            output.equal_elem(0.0).into_data()
        });
        assert_ne!(masks[0], masks[1], "each step needs new random numbers");
        (masks, engine.state_dict().unwrap())
    };
    assert_eq!(train(3), train(1));
}
