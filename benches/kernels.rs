//! Throughput of the reduction kernels, in bytes of result per second.
//!
//! `cargo bench --bench kernels`, or `cargo bench --bench kernels -- f16` for some of them.

use std::hint::black_box;
use std::time::Duration;

use criterion::{Criterion, SamplingMode, Throughput};
use half::{bf16, f16};
use ringway_collectives::kernel::{Kernel, Operand, ReduceOp, Scalar};

/// Three buffers of the first size fit a core's own cache; of the second, few CPUs' shared one.
const SIZES: [(&str, usize); 2] = [("64KiB", 64 << 10), ("128MiB", 128 << 20)];

/// One pair for each distinct kind of loop.
const PAIRS: [(Scalar, ReduceOp); 11] = [
    (Scalar::F32, ReduceOp::Sum),
    (Scalar::F32, ReduceOp::Max),
    (Scalar::F32, ReduceOp::Avg),
    (Scalar::F64, ReduceOp::Sum),
    (Scalar::F16, ReduceOp::Sum),
    (Scalar::F16, ReduceOp::Max),
    (Scalar::F16, ReduceOp::Avg),
    (Scalar::Bf16, ReduceOp::Sum),
    (Scalar::Bf16, ReduceOp::Avg),
    (Scalar::I32, ReduceOp::Sum),
    (Scalar::Bool, ReduceOp::Or),
];

fn main() {
    let mut criterion = Criterion::default()
        .sample_size(10)
        .nresamples(10_000)
        .warm_up_time(Duration::from_millis(100))
        .measurement_time(Duration::from_millis(700))
        .configure_from_args();
    for (label, bytes) in SIZES {
        let mut group = criterion.benchmark_group(label);
        group.throughput(Throughput::Bytes(bytes as u64)).sampling_mode(SamplingMode::Flat);
        let (mut out, theirs) = (input(Scalar::F32, bytes), input(Scalar::F32, bytes));

        // What the memory system allows, to judge the rest by.
        group.bench_function("copy", |bencher| {
            bencher.iter(|| black_box(&mut out).copy_from_slice(&theirs));
        });

        // Only a sum is timed in place: a repeated average would decay into slow subnormals.
        group.bench_function("f32/sum/in-place", |bencher| {
            let kernel = Kernel::new(Scalar::F32, ReduceOp::Sum).unwrap();
            bencher
                .iter(|| kernel.reduce(black_box(&mut out), &operands([None, Some(&theirs)]), 2));
        });

        for (scalar, operation) in PAIRS {
            let kernel = Kernel::new(scalar, operation).unwrap();
            let mut inputs = None;
            group.bench_function(format!("{scalar}/{operation}"), |bencher| {
                let (mine, theirs) =
                    inputs.get_or_insert_with(|| (input(scalar, bytes), input(scalar, bytes)));
                bencher.iter(|| {
                    kernel.reduce(black_box(&mut out), &operands([Some(mine), Some(theirs)]), 2)
                });
            });
        }

        for scalar in [Scalar::F32, Scalar::F16, Scalar::Bf16] {
            let kernel = Kernel::new(scalar, ReduceOp::Sum).unwrap();
            let mut inputs = None;
            group.bench_function(format!("{scalar}/sum/of-4"), |bencher| {
                let inputs = inputs.get_or_insert_with(|| [(); 4].map(|()| input(scalar, bytes)));
                let operands = operands(inputs.each_ref().map(|input| Some(&input[..])));
                bencher.iter(|| kernel.reduce(black_box(&mut out), &operands, 4));
            });
        }
        group.finish();
    }
    criterion.final_summary();
}

fn operands<const N: usize>(inputs: [Option<&[u8]>; N]) -> [Operand<'_>; N] {
    inputs.map(|bytes| Operand { bytes, weight: 1 })
}

/// Ordinary values of the type, since arbitrary bits would include subnormals and NaNs.
fn input(scalar: Scalar, bytes: usize) -> Vec<u8> {
    let mut pattern = Vec::new();
    for index in 0..=u8::MAX {
        let value = (f32::from(index) - 100.5) / 7.0;
        match scalar {
            Scalar::F32 => pattern.extend(value.to_ne_bytes()),
            Scalar::F64 => pattern.extend(f64::from(value).to_ne_bytes()),
            Scalar::F16 => pattern.extend(f16::from_f32(value).to_ne_bytes()),
            Scalar::Bf16 => pattern.extend(bf16::from_f32(value).to_ne_bytes()),
            Scalar::Bool => pattern.push(index % 2),
            _ => pattern.push(index.wrapping_mul(167)),
        }
    }
    pattern.repeat(bytes / pattern.len())
}
