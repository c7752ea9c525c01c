//! One checked call of every collective, and a message round the ring.

use ringway::{Group, Op, OutOfPlace, Result};

use super::{assert_same, sum_of_words, words};

/// Each rank's block has `block` words. `hold` makes the buffers, of what they first hold.
pub fn check_every_collective<B: AsRef<[u32]> + AsMut<[u32]>>(
    group: &Group,
    block: usize,
    hold: impl Fn(Vec<u32>) -> B,
) -> Result<()> {
    let (me, size, root) = (group.rank(), group.size(), group.size() / 2);
    let (whole, mine) = (block * size, block * me..block * (me + 1));
    let all: Vec<_> = (0..size).map(|rank| words(rank, whole, block)).collect();
    let sum = sum_of_words(size, whole, block);
    let column = |at: usize| -> Vec<u32> {
        all.iter().flat_map(|theirs| &theirs[at..at + block]).copied().collect()
    };
    let (input, mut output) = (hold(all[me].clone()), hold(vec![0; whole]));
    let (input, output) = (input.as_ref(), output.as_mut());
    let check = |name: &str, found: &mut [u32], expected: &[u32]| {
        assert_same(found, expected, &format!("{name} of blocks of {block} on {group:?}"));
        found.copy_from_slice(&input[..found.len()]);
    };

    group.all_reduce(&mut OutOfPlace(input, &mut *output), Op::Sum)?;
    check("all_reduce", output, &sum);
    group.all_reduce(output, Op::Sum)?;
    check("all_reduce in place", output, &sum);
    group.broadcast(output, root)?;
    check("broadcast", output, &all[root]);
    group.reduce(&mut OutOfPlace(input, &mut *output), Op::Sum, root)?;
    check("reduce", output, if me == root { &sum } else { input });
    group.all_gather(&mut OutOfPlace(&input[..block], &mut *output))?;
    check("all_gather", output, &column(0));
    group.reduce_scatter(&mut OutOfPlace(input, &mut output[..block]), Op::Sum)?;
    check("reduce_scatter", &mut output[..block], &sum[mine.clone()]);
    group.gather(&mut OutOfPlace(&input[..block], &mut *output), root)?;
    check("gather", output, &if me == root { column(0) } else { input.into() });
    group.scatter(&mut OutOfPlace(input, &mut output[..block]), root)?;
    check("scatter", &mut output[..block], &all[root][mine.clone()]);
    group.all_to_all(&mut OutOfPlace(input, &mut *output))?;
    check("all_to_all", output, &column(mine.start));
    let before = (me + size - 1) % size;
    group.send_recv(&mut OutOfPlace(input, &mut *output), (me + 1) % size, before, 0)?;
    check("send_recv", output, &all[before]);
    group.barrier()
}
