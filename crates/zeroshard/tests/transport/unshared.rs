//! The engine's paths for ranks that share no memory, without MPI.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use zeroshard::World;
use zeroshard::frontend::comm::{Job, Key, Memory, Result, Shared, Shm, Transport};
use zeroshard::frontend::{Event, FutureExt, Gradient, Weight};

use crate::training::{Run, backward, over_shared_memory};

/// So little that most buckets take several rounds.
const ROUND: usize = 1024;

/// Shared memory that only passes messages, and counts the bytes that this rank receives.
struct Unshared(Shm, Arc<AtomicUsize>);

impl Transport for Unshared {
    fn rank(&self) -> usize {
        self.0.rank()
    }

    fn size(&self) -> usize {
        self.0.size()
    }

    fn shares_memory(&self) -> bool {
        false
    }

    fn set_timeout(&mut self, timeout: Duration) {
        self.0.set_timeout(timeout);
    }

    fn outbox(&mut self) -> &mut [u8] {
        &mut self.0.outbox()[..ROUND]
    }

    fn all_gather(&mut self, len: usize) -> Result<()> {
        assert!(len <= ROUND);
        self.1.fetch_add(len * (self.size() - 1), Relaxed);
        self.0.all_gather(len)
    }

    fn all_to_all(&mut self, len: usize) -> Result<()> {
        assert!(len * self.size() <= ROUND);
        self.1.fetch_add(len * (self.size() - 1), Relaxed);
        self.0.all_to_all(len)
    }

    fn inbox(&self, source: usize) -> &[u8] {
        self.0.inbox(source)
    }

    fn share(&mut self, len: usize) -> Result<Shared> {
        Ok(Shared { own: Memory::zeroed(len)?, peers: Vec::new() })
    }

    fn has_failed(&self) -> bool {
        self.0.has_failed()
    }

    fn abort(&mut self, message: &str) {
        self.0.abort(message);
    }
}

fn on_ranks<T: Send>(size: usize, body: impl Fn(World, &AtomicUsize) -> T + Sync) -> Vec<T> {
    let key = Key::random().unwrap();
    let run = &|rank| {
        let shm = Shm::connect(Job { key, rank, size }, Duration::from_secs(60)).unwrap();
        let received = Arc::default();
        body(World::over_transport(Box::new(Unshared(shm, Arc::clone(&received)))), &received)
    };
    std::thread::scope(|scope| {
        let ranks: Vec<_> = (0..size).map(|rank| scope.spawn(move || run(rank))).collect();
        ranks.into_iter().map(|rank| rank.join().unwrap()).collect()
    })
}

fn assert_equals_shared_memory(sizes: &[usize], diverge: bool) {
    for stage in 0..=3 {
        for layout in ["flat", "tensor", "whole"] {
            let run = Run { stage, layout, large: 2503, diverge };
            for &ranks in sizes {
                let seen = on_ranks(ranks, |world, _| run.train(&world).unwrap());
                assert_eq!(seen, over_shared_memory(ranks, run), "{ranks} ranks, {run:?}");
            }
        }
    }
}

#[test]
fn every_stage_and_layout_equals_shared_memory() {
    assert_equals_shared_memory(&[1, 2, 3], false);
}

#[test]
fn ranks_that_diverge_equal_shared_memory() {
    assert_equals_shared_memory(&[2, 4], true);
}

/// The bytes that rank 0 receives in each backward of a window, in sizes of the fp32 model.
fn traffic(ranks: usize, stage: u8) -> [f64; 2] {
    on_ranks(ranks, |world, received| {
        let run = Run { stage, large: 30_000, ..Run::SMALL };
        let mut engine = run.engine(&world, true, 60).unwrap();
        let model: usize = engine.layout().params.iter().map(|param| 4 * param.numel()).sum();
        [0, 1].map(|batch| {
            received.store(0, Relaxed);
            backward(&mut engine, batch, |_| true).unwrap();
            let bytes = received.load(Relaxed);
            engine.step(false).block_on().unwrap();
            bytes as f64 / model as f64
        })
    })[0]
}

#[test]
fn stages_0_and_1_reduce_once_a_step() {
    for stage in 0..=2 {
        let [first, last] = traffic(2, stage);
        assert!(last > 0.4 && (first < 0.01) == (stage < 2), "stage {stage}: {first}, {last}");
    }
}

#[test]
fn the_traffic_of_stage_0_does_not_grow_with_the_ranks() {
    let [_, last] = traffic(6, 0);
    assert!((1.5..2.0).contains(&last), "{last}");
}

#[test]
fn a_gradient_that_one_rank_summed_is_blamed_on_all() {
    on_ranks(3, |world, _| {
        let mut engine = Run { stage: 0, ..Run::SMALL }.engine(&world, true, 60).unwrap();
        let values = [0.0, 0.0, if world.rank() == 1 { f32::NAN } else { 1.0 }];
        engine.set_boundary(true);
        engine.begin_backward(Weight::Plain, 1.0).block_on().unwrap();
        engine.reduce(&[Gradient { param: 0, values: values[..].into() }]).block_on().unwrap();
        engine.handle(Event::EndBackward).block_on().unwrap();
        let reason = engine.step(false).block_on().unwrap().unwrap().skipped.unwrap();
        assert_eq!(reason, "the gradient of layers.0.fc.bias is not finite on rank 1");
    });
}
