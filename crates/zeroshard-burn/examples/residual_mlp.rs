//! Trains a residual MLP at stage 3, written as blocks so that a rank holds one layer at a time.
//!
//! ```text
//! cargo build --release -p zeroshard-burn --example residual_mlp
//! zeroshard launch --ranks 2 -- target/release/examples/residual_mlp FOLDER [STEPS]
//! ```
//!
//! It saves to `FOLDER`. Run it again with more steps, on any number of ranks, and it goes on.

use burn::module::Module;
use burn::nn::{Linear, LinearConfig};
use burn::tensor::activation::gelu;
use burn::tensor::{Device, Distribution, Tensor};
use zeroshard_burn::{Config, Engine, LoadOptions, Pass, SaveOptions, World};

const CONFIG: &str = r#"{
    "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 1000},
    "optimizer": {"type": "AdamW", "params": {"lr": 2e-3}},
    "gradient_clipping": 1.0,
    "steps_per_print": 50
}"#;
const WIDTH: usize = 64;

#[derive(Module, Debug)]
struct Mlp {
    input: Linear,
    layers: Vec<Linear>,
    head: Linear,
}

impl Mlp {
    fn new(device: &Device) -> Self {
        let linear = |from, to| LinearConfig::new(from, to).init(device);
        let layers = (0..4).map(|_| linear(WIDTH, WIDTH)).collect();
        Self { input: linear(2, WIDTH), layers, head: linear(WIDTH, 1) }
    }

    fn forward(&self, pass: &Pass, points: Tensor<2>) -> Tensor<2> {
        let mut x = pass.block(&self.input, (), move |input, ()| input.forward(points.clone()));
        for layer in &self.layers {
            x = pass.block(layer, x, |layer, x| x.clone() + layer.forward(gelu(x)));
        }
        self.head.forward(x.into_tensor())
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    tracing_subscriber::fmt().init();
    let mut args = std::env::args().skip(1);
    let folder = args.next().ok_or("usage: residual_mlp FOLDER [STEPS]")?;
    let steps: u64 = args.next().map_or(Ok(200), |steps| steps.parse())?;

    let (world, device) = (World::from_env()?, Device::flex().autodiff());
    device.seed(world.rank() as u64); // each rank draws its own batches
    let mut engine = Engine::new(Mlp::new(&device), &CONFIG.parse::<Config>()?, &world)?;
    engine.load_checkpoint(&folder, &LoadOptions::new())?;

    while engine.steps() < steps {
        let points = Tensor::<2>::random([64, 2], Distribution::Uniform(-2.0, 2.0), &device);
        let heights = points.clone().square().sum_dim(1).sin();
        let loss =
            engine.forward(|mlp, pass| (mlp.forward(pass, points) - heights).square().mean())?;
        engine.backward(loss)?;
        engine.step()?;
    }
    engine.save_checkpoint(&folder, &SaveOptions::new().keep(2), Default::default())?;
    Ok(())
}
