//! A resumed run draws the random numbers of the uninterrupted one. Burn has one generator for a
//! whole process, so this test has a process to itself.

use burn::nn::{Dropout, DropoutConfig, Linear, LinearConfig};
use burn::tensor::{Device, Distribution, Tensor};
use zeroshard_burn::{Config, Engine, LoadOptions, SaveOptions, World};

const CONFIG: &str = r#"{"optimizer": {"type": "AdamW"}, "gradient_accumulation_steps": 2,
    "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 10}}}"#;

fn start(seed: u64) -> Engine<(Linear, Dropout)> {
    let device = Device::flex().autodiff();
    device.seed(seed);
    let model = (LinearConfig::new(8, 8).init(&device), DropoutConfig::new(0.5).init());
    Engine::new(model, &CONFIG.parse::<Config>().unwrap(), &World::from_env().unwrap()).unwrap()
}

fn batch() -> Tensor<2> {
    Tensor::random([4, 8], Distribution::Default, &Device::flex().autodiff())
}

fn train_until(engine: &mut Engine<(Linear, Dropout)>, steps: u64) {
    while engine.steps() < steps {
        let x = batch();
        let loss =
            engine.forward(|(linear, drop), _| drop.forward(linear.forward(x)).square().mean());
        engine.backward(loss.unwrap()).unwrap();
        engine.step().unwrap();
    }
}

#[test]
fn dropout_and_random_batches_go_on_where_they_were() {
    let mut straight = start(1);
    train_until(&mut straight, 8);
    for draws_before_saving in [false, true] {
        let (folder, mut saver) = (tempfile::tempdir().unwrap(), start(1));
        train_until(&mut saver, 4);
        draws_before_saving.then(batch);
        saver.save_checkpoint(&folder, &SaveOptions::new(), 0.into()).unwrap();
        train_until(&mut saver, 8);

        let mut resumed = start(2);
        resumed.load_checkpoint(&folder, &LoadOptions::new()).unwrap().unwrap();
        train_until(&mut resumed, 8);
        assert_eq!(resumed.state_dict(), saver.state_dict());
        assert_eq!(resumed.state_dict() == straight.state_dict(), !draws_before_saving);
    }
}
