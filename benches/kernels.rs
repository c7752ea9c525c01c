//! Throughput of the reduction kernels.

fn main() {}
