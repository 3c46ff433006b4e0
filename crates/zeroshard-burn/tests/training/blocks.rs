//! Blocks that branch, and blocks that are misused.

use std::cell::RefCell;
use std::rc::Rc;

use burn::nn::Linear;
use burn::tensor::{DType, Tensor};

use crate::harness::*;
use crate::models::Routed;

#[test]
fn skip_connections_and_several_forwards_give_the_plain_gradient() {
    let input = |batch| noise([4, 3], batch, DType::F32);
    let mut twin = seeded::<Routed>(0);
    let plain = |batch| {
        let stem = twin.experts[0].forward(input(batch));
        let joined = twin.experts[2].forward(stem.clone() * twin.experts[1].forward(stem.clone()));
        mse(joined + stem, batch)
    };
    let (start, loss) = (flat(tensors(&twin)), (plain(0) + plain(1) + plain(2) + plain(3)) / 2.0);
    twin = twin_step(twin, &mut burn::optim::SgdConfig::new().init(), loss);
    let want = flat(tensors(&twin));
    for stage in [1, 3] {
        on_ranks(2, |world| {
            let mut engine = engine::<Routed>(&config(stage, "flat", SGD, ""), world);
            let losses = [world.rank(), world.rank() + 2].map(|batch| {
                engine.forward(|model, pass| {
                    let stem = pass
                        .block(&model.experts[0], (), move |layer, ()| layer.forward(input(batch)));
                    let side = pass.block(&model.experts[1], stem.clone(), Linear::forward);
                    let joined =
                        pass.block(&model.experts[2], (stem.clone(), side), |layer, (a, b)| {
                            layer.forward(a * b)
                        });
                    mse(joined.into_tensor() + stem.into_tensor(), batch)
                })
            });
            losses.into_iter().for_each(|loss| engine.backward(loss.unwrap()).unwrap());
            engine.step().unwrap();
            assert_follows(&weights(&engine), &want, &start, 1e-4);
        });
    }
}

#[test]
fn a_block_that_captures_a_parameter_is_refused() {
    for stage in [1, 3] {
        on_ranks(1, |world| {
            let mut engine = engine::<Routed>(&config(stage, "flat", SGD, ""), world);
            let loss = engine.forward(|model, pass| {
                let other: Tensor<2> = model.experts[1].weight.val();
                mse(
                    pass.block(&model.experts[0], (), move |layer, ()| {
                        layer.forward(other.clone())
                    })
                    .into_tensor(),
                    0,
                )
            });
            let error = loss.and_then(|loss| engine.backward(loss)).unwrap_err();
            assert!(error.to_string().contains("pass it as an input"));
        });
    }
}

#[test]
fn a_block_runs_once_at_stage_3_and_a_weight_that_it_lets_out_keeps_its_value() {
    on_ranks(2, |world| {
        let mut engine = engine::<Routed>(&config(3, "flat", SGD, ""), world);
        let (before, seen) = (weights(&engine), Rc::new(RefCell::new(Vec::new())));
        let loss = engine.forward(|model, pass| {
            let outputs = [0, 1].map(|nth| {
                let seen = Rc::clone(&seen);
                pass.block(&model.experts[nth], (), move |layer, ()| {
                    seen.borrow_mut().push(layer.weight.val().inner());
                    layer.forward(noise([4, 3], 0, DType::F32))
                })
            });
            mse(outputs[0].clone().into_tensor(), 0)
        });
        assert_eq!(engine.memory_report().gathered, 0);
        engine.backward(loss.unwrap()).unwrap();
        engine.step().unwrap();
        let read = |nth: usize| Vec::from_iter(seen.borrow()[nth].to_data().iter::<f32>());
        assert_eq!((seen.borrow().len(), &read(0)), (2, &before["experts.0.weight"]));
        assert_ne!(weights(&engine)["experts.0.weight"], before["experts.0.weight"]);
        // No backward reached the second block, so its weight is gone.
        read(1);
        let error = engine.evaluate(|_, _| ()).unwrap_err();
        assert!(error.to_string().contains("keep no weight past its block"));
    });
}
