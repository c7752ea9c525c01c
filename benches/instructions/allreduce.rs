//! Small allreduces for callgrind to count the instructions of. `run.sh` runs this.
//!
//! Usage: `instructions CALLS`
//!
//! One thread makes both ranks' calls, so the counted call finds its peer's data waiting, and never spins.

use std::error::Error;

use ringway::{Group, Op};

/// Enough to make the links, and to fill every cache and queue.
const WARM_UPS: u32 = 600;

fn main() -> Result<(), Box<dyn Error>> {
    let calls = std::env::args().nth(1).ok_or("expected CALLS")?.parse()?;
    let ranks = Group::builder().dead_after(None).build_local(2)?;
    let uncounted: fn(&Group, &mut [f32]) -> _ = |rank, values| rank.all_reduce(values, Op::Sum);
    for (count, all_reduce) in [(WARM_UPS, uncounted), (calls, counted_all_reduce)] {
        for _ in 0..count {
            let (pending, mut values) =
                (ranks[1].start().attended().all_reduce([1.0f32; 2], Op::Sum), [2.0; 2]);
            all_reduce(&ranks[0], &mut values)?;
            if [values, pending.wait()?] != [[3.0; 2]; 2] {
                return Err("wrong result".into());
            }
        }
    }
    Ok(())
}

#[inline(never)]
fn counted_all_reduce(rank: &Group, values: &mut [f32]) -> ringway::Result<()> {
    // The compiler would otherwise make one function of this and the uncounted one.
    std::hint::black_box(rank).all_reduce(values, Op::Sum)
}
