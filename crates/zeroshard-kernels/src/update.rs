//! Optimizer updates. Unscaling, clipping, the update and the cast to 16 bits are one pass.

use crate::cpu::{Cpu, Kernel, Split};
use crate::element::{Element, FloatsMut, with_element};
use crate::moments::{BLOCK, Moment, Workbench, scramble};
use crate::rule::{Hyper, Rule};
use crate::squares::{self, Squares};

/// The scalars of one parameter's update.
#[derive(Clone, Copy, Debug)]
pub struct Step {
    /// The hyperparameters of its group.
    pub hyper: Hyper,
    /// How many updates it has had, this one included.
    pub count: u64,
    /// The factor that unscales, averages and clips its gradient.
    pub grad_scale: f32,
    /// For Lamb, the [trust ratio](Hyper::trust_ratio). Otherwise 1.
    pub trust: f64,
    /// Its number, which picks the noise that rounds its moments.
    pub param: usize,
}

/// The same elements of a parameter's buffers.
#[derive(Debug)]
pub struct Shard<'a> {
    /// The first one's place in the parameter.
    pub start: usize,
    /// The fp32 weights.
    pub master: &'a mut [f32],
    /// The summed gradient.
    pub grad: &'a [f32],
    /// The rule's [moments](Rule::moments), then empty ones.
    pub moments: [Moment<'a>; 2],
    /// The 16-bit weights that the model computes with.
    pub weights: Option<FloatsMut<'a>>,
}

impl Cpu {
    /// Applies one step to `shard`. Lamb needs [`Cpu::lamb_moments`] first.
    pub fn update(self, step: &Step, shard: Shard<'_>) {
        shard.check(step);
        self.run(&Update(Scalars::new(step)), shard);
    }

    /// Advances Lamb's moments. Returns the squares of the weights and of their coming update.
    pub fn lamb_moments(self, step: &Step, shard: Shard<'_>) -> [Squares; 2] {
        shard.check(step);
        self.run(&LambMoments(Scalars::new(step)), shard)
    }
}

impl Shard<'_> {
    fn check(&self, step: &Step) {
        let len = self.master.len();
        assert_eq!(self.grad.len(), len);
        assert!(
            self.moments[..step.hyper.rule.moments().len()]
                .iter()
                .all(|m| m.bytes.len() == m.format.bytes(len))
        );
        assert!(self.weights.as_ref().is_none_or(|weights| weights.numel() == len));
    }
}

impl Split for Shard<'_> {
    fn len(&self) -> usize {
        self.master.len()
    }

    #[inline(always)]
    fn split_at(self, mid: usize) -> (Self, Self) {
        let master = self.master.split_at_mut(mid);
        let grad = self.grad.split_at(mid);
        let [m, v] = self.moments;
        let (m, v, start) = (m.split_at(mid), v.split_at(mid), self.start);
        let weights = self.weights.map(|weights| weights.split_at(mid)).unzip();
        (
            Shard {
                start,
                master: master.0,
                grad: grad.0,
                moments: [m.0, v.0],
                weights: weights.0,
            },
            Shard {
                start: start + mid,
                master: master.1,
                grad: grad.1,
                moments: [m.1, v.1],
                weights: weights.1,
            },
        )
    }
}

/// A step's constants, worked out in f64 and rounded once.
#[derive(Clone, Copy)]
struct Scalars {
    rule: Rule,
    first_step: bool,
    seed: u32,
    grad_scale: f32,
    step_size: f32,
    /// The weight decay that is added to the gradient, or for Lamb to the update.
    decay: f32,
    /// The factor by which decoupled weight decay shrinks a weight.
    shrink: f32,
    /// A moment becomes `keep * moment + take * new`.
    keep: [f32; 2],
    take: [f32; 2],
    /// The factor that corrects the second moment's root for bias.
    root_scale: f32,
    /// Added inside and outside the root.
    eps: [f32; 2],
}

impl Scalars {
    fn new(&Step { hyper, count, grad_scale, trust, param }: &Step) -> Self {
        let blend = |betas: [f64; 2]| (betas, betas.map(|beta| 1.0 - beta));
        let ((keep, take), eps) = match hyper.rule {
            Rule::Lamb { betas, eps, eps_inside_sqrt: true, .. } => (blend(betas), [eps, 0.0]),
            Rule::Adam { betas, eps, .. } | Rule::Lamb { betas, eps, .. } => {
                (blend(betas), [0.0, eps])
            }
            Rule::Muon { momentum, .. } => (blend([momentum, 0.0]), [0.0; 2]),
            Rule::Lion { betas } => (blend(betas), [0.0; 2]),
            Rule::Sgd { momentum, dampening, .. } => {
                (([momentum, 0.0], [1.0 - dampening, 0.0]), [0.0; 2])
            }
            Rule::Adagrad { eps, .. } => (([1.0; 2], [1.0; 2]), [0.0, eps]),
        };
        let (decay, shrink) = match hyper.rule {
            Rule::Adam { decoupled: true, .. } | Rule::Lion { .. } => {
                (0.0, 1.0 - hyper.lr * hyper.weight_decay)
            }
            _ => (hyper.weight_decay, 1.0),
        };
        Self {
            rule: hyper.rule,
            first_step: count == 1,
            seed: scramble(scramble(param as u32 + 1).wrapping_add(count as u32)),
            grad_scale,
            step_size: (hyper.step_size(count) * trust) as f32,
            decay: decay as f32,
            shrink: shrink as f32,
            keep: keep.map(|x| x as f32),
            take: take.map(|x| x as f32),
            root_scale: hyper.corrections(count)[1].sqrt().recip() as f32,
            eps: eps.map(|x| x as f32),
        }
    }

    #[inline(always)]
    fn gradient(self, grad: f32, weight: f32) -> f32 {
        grad * self.grad_scale + self.decay * weight
    }

    #[inline(always)]
    fn advance(self, grad: f32, m: &mut f32, v: &mut f32) {
        *m = self.keep[0] * *m + self.take[0] * grad;
        *v = self.keep[1] * *v + self.take[1] * grad * grad;
    }

    #[inline(always)]
    fn lamb_update(self, weight: f32, m: f32, v: f32) -> f32 {
        m / ((v + self.eps[0]).sqrt() + self.eps[1]) + self.decay * weight
    }

    #[inline(always)]
    fn update(self, weights: &mut [f32], grads: &[f32], m: &mut [f32], v: &mut [f32]) {
        let pairs = weights.iter_mut().zip(grads);
        match self.rule {
            Rule::Adam { .. } => {
                for (((weight, &grad), m), v) in pairs.zip(m).zip(v) {
                    self.advance(self.gradient(grad, *weight), m, v);
                    let update = *m / (v.sqrt() * self.root_scale + self.eps[1]);
                    *weight = *weight * self.shrink - self.step_size * update;
                }
            }
            Rule::Sgd { momentum: 0.0, .. } => {
                for (weight, &grad) in pairs {
                    *weight -= self.step_size * self.gradient(grad, *weight);
                }
            }
            Rule::Sgd { nesterov, .. } => {
                for ((weight, &grad), m) in pairs.zip(m) {
                    let grad = self.gradient(grad, *weight);
                    let blended = self.keep[0] * *m + self.take[0] * grad;
                    *m = if self.first_step { grad } else { blended };
                    *weight -=
                        self.step_size * if nesterov { grad + self.keep[0] * *m } else { *m };
                }
            }
            Rule::Adagrad { initial_accumulator, .. } => {
                for ((weight, &grad), sum) in pairs.zip(m) {
                    let grad = self.gradient(grad, *weight);
                    let initial = if self.first_step { initial_accumulator as f32 } else { 0.0 };
                    *sum = (*sum + initial) + grad * grad;
                    *weight -= self.step_size * (grad / (sum.sqrt() + self.eps[1]));
                }
            }
            Rule::Lion { .. } => {
                for ((weight, &grad), m) in pairs.zip(m) {
                    let grad = grad * self.grad_scale;
                    let blended = self.keep[0] * *m + self.take[0] * grad;
                    let step = if blended == 0.0 { 0.0 } else { self.step_size * blended.signum() };
                    *weight = *weight * self.shrink - step;
                    *m = self.keep[1] * *m + self.take[1] * grad;
                }
            }
            Rule::Muon { .. } => {
                for (&grad, m) in grads.iter().zip(m) {
                    *m += self.take[0] * (grad * self.grad_scale - *m);
                }
            }
            Rule::Lamb { .. } => {
                for (((weight, _), m), v) in pairs.zip(m).zip(v) {
                    *weight -= self.step_size * self.lamb_update(*weight, *m, *v);
                }
            }
        }
    }
}

struct Update(Scalars);

impl Kernel<Shard<'_>> for Update {
    type Output = ();

    #[inline(always)]
    fn apply(&self, mut rest: Shard<'_>) {
        let mut bench = Workbench::new(self.0.seed);
        while rest.len() > 0 {
            let len = rest.len().min(BLOCK);
            let (Shard { start, master, grad, mut moments, weights }, tail) = rest.split_at(len);
            rest = tail;
            let [m, v] = bench.open(&mut moments, len);
            self.0.update(master, grad, m, v);
            bench.close(&mut moments, start, len);
            if let Some(weights) = weights {
                with_element!(weights.dtype(), T => {
                    for (weight, &master) in weights.typed::<T>().iter_mut().zip(&*master) {
                        *weight = T::round_from(master);
                    }
                });
            }
        }
    }

    fn merge((): (), (): ()) {}
}

struct LambMoments(Scalars);

impl Kernel<Shard<'_>> for LambMoments {
    type Output = [Squares; 2];

    #[inline(always)]
    fn apply(&self, mut rest: Shard<'_>) -> [Squares; 2] {
        let scalars = self.0;
        let mut total = [Squares::default(); 2];
        let (mut updates, mut bench) = ([0.0; BLOCK], Workbench::new(scalars.seed));
        while rest.len() > 0 {
            let len = rest.len().min(BLOCK);
            let (Shard { start, master, grad, mut moments, .. }, tail) = rest.split_at(len);
            rest = tail;
            let [m, v] = bench.open(&mut moments, len);
            let inputs = master.iter().zip(grad);
            for ((((&weight, &grad), m), v), update) in inputs.zip(m).zip(v).zip(&mut updates) {
                scalars.advance(grad * scalars.grad_scale, m, v);
                *update = scalars.lamb_update(weight, *m, *v);
            }
            bench.close(&mut moments, start, len);
            total = Self::merge(total, [squares::block(master), squares::block(&updates[..len])]);
        }
        total
    }

    fn merge(left: [Squares; 2], right: [Squares; 2]) -> [Squares; 2] {
        [left[0].merge(right[0]), left[1].merge(right[1])]
    }
}
