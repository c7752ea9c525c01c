//! The tests, on ranks that are threads. They share one binary, because each binary links the framework.

mod collectives;
mod faults;
#[path = "../../examples/candle_gpt2/generate.rs"]
mod generate;
mod gpt2;
mod gradients;
#[path = "../../examples/candle_gpt2/model.rs"]
mod model;
mod replica;

use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

use candle_core::{DType, Device, Tensor};
use ringway_candle::TensorGroup;
use ringway_candle::ringway::Group;

/// What `body` returns on each of `size` ranks.
fn on_threads<T: Send>(size: usize, body: impl Fn(Group) -> T + Sync) -> Vec<T> {
    std::thread::scope(|scope| {
        let groups = Group::local(size).unwrap().into_iter();
        let ranks: Vec<_> = groups.map(|group| scope.spawn(|| body(group))).collect();
        ranks.into_iter().map(|rank| rank.join().unwrap()).collect()
    })
}

/// Runs `body` on each of `size` ranks, with a deadline that turns a hang into a failure.
fn on_ranks(size: usize, body: impl Fn(&TensorGroup) -> candle_core::Result<()> + Sync) {
    on_threads(size, |group| {
        body(&TensorGroup::new(group.with_timeout(Duration::from_secs(60)))).unwrap()
    });
}

fn values(tensor: &Tensor) -> Vec<f32> {
    match tensor.elem_count() {
        0 => Vec::new(),
        _ => tensor.to_dtype(DType::F32).unwrap().flatten_all().unwrap().to_vec1().unwrap(),
    }
}

/// Values between -1 and 1 that depend only on `seed`, so that every rank can make them.
fn random(seed: impl Hash, dims: &[usize]) -> Tensor {
    let value = |index: usize| {
        let mut hasher = DefaultHasher::new();
        (&seed, index).hash(&mut hasher);
        (hasher.finish() % 2001) as f32 / 1000.0 - 1.0
    };
    Tensor::from_vec((0..dims.iter().product()).map(value).collect(), dims, &Device::Cpu).unwrap()
}

#[track_caller]
fn assert_close(found: &Tensor, wanted: &Tensor) {
    assert_eq!((found.dtype(), found.dims()), (wanted.dtype(), wanted.dims()));
    let (found, wanted) = (values(found), values(wanted));
    let is_close = found.iter().zip(&wanted).all(|(a, b)| (a - b).abs() <= 1e-4 * b.abs().max(1.0));
    assert!(is_close, "found {found:?}, wanted {wanted:?}");
}
