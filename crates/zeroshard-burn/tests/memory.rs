//! What a backward pass holds. It counts the whole process's heap, so it is a program of its own.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use burn::nn::{Linear, LinearConfig};
use burn::tensor::{Device, Tensor};
use zeroshard_burn::{Config, Engine, World};

const WIDTH: usize = 256;
const LAYER_BYTES: usize = 4 * WIDTH * WIDTH;

static LIVE: AtomicUsize = AtomicUsize::new(0);
static PEAK: AtomicUsize = AtomicUsize::new(0);

struct Counting;

// SAFETY: every call goes on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        PEAK.fetch_max(LIVE.fetch_add(layout.size(), Relaxed) + layout.size(), Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, address: *mut u8, layout: Layout) {
        LIVE.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(address, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn the_peak_grows_with_neither_micro_batches_nor_depth_and_frozen_layers_keep_no_gradient() {
    let config: Config = r#"{
        "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0},
        "gradient_accumulation_steps": 9,
        "optimizer": {"type": "SGD"}
    }"#
    .parse()
    .unwrap();
    let device = Device::flex().autodiff();
    let layers: Vec<_> = (0..16).map(|_| LinearConfig::new(WIDTH, WIDTH).init(&device)).collect();
    let mut engine = Engine::new(layers, &config, &World::from_env().unwrap()).unwrap();
    let is_trained = |name: &str| name.split('.').next().unwrap().parse::<u8>().unwrap() % 2 == 0;
    engine.set_trainable(is_trained);

    let mut micro_batch = || {
        let batch = Tensor::<2>::ones([2, WIDTH], &device);
        let loss = engine.forward(|layers, pass| {
            let mut x = pass.block(&layers[0], (), move |layer, ()| layer.forward(batch.clone()));
            for layer in &layers[1..] {
                x = pass.block(layer, x, Linear::forward);
            }
            x.into_tensor().square().mean()
        });
        engine.backward(loss.unwrap()).unwrap();
        assert!(engine.step().unwrap().is_none());
    };
    micro_batch(); // Burn keeps its scratch buffers from here on
    let before = LIVE.load(Relaxed);
    PEAK.store(before, Relaxed);
    let peaks = [(); 7].map(|()| {
        micro_batch();
        PEAK.load(Relaxed) - before
    });
    assert!((LAYER_BYTES..5 * LAYER_BYTES).contains(&peaks[0]), "{peaks:?}");
    assert!(peaks[6] < peaks[0] + LAYER_BYTES / 2, "{peaks:?}");
    assert!(engine.memory_report().peak_gathered <= 3 * LAYER_BYTES);
    for (name, pieces) in engine.local_state().unwrap() {
        assert_eq!(pieces.contains_key("grad"), is_trained(&name), "{name}");
    }
}
