//! Fits a line by data-parallel gradient descent. Each rank sees only its share of the points.
//!
//! ```sh
//! cargo build --release --bins --examples
//! target/release/ringway run --ranks 4 -- target/release/examples/data_parallel
//! ```

use ringway::{Group, Op};

fn main() -> ringway::Result<()> {
    let world = Group::from_env()?;
    let xs: Vec<f32> =
        (world.rank()..1000).step_by(world.size()).map(|i| i as f32 / 1000.0).collect();

    // Every rank must start from the same weights, whatever it would have picked.
    let mut weights = [world.rank() as f32; 2];
    world.broadcast(&mut weights, 0)?;

    for _ in 0..500 {
        let mut gradient = [0.0f32; 2];
        for &x in &xs {
            let error = weights[0] * x + weights[1] - (3.0 * x - 1.0);
            gradient[0] += error * x / 1000.0;
            gradient[1] += error / 1000.0;
        }
        world.all_reduce(&mut gradient, Op::Sum)?;
        weights = [weights[0] - gradient[0], weights[1] - gradient[1]];
    }

    println!("y = {:.3} x {:+.3}", weights[0], weights[1]);
    world.close()
}
