//! Every collective gives on a device the bits that it gives on the host.

use ringway::cuda::Cuda;
use ringway::{Buffers, Group, Joined, Op, OutOfPlace, Result, Uneven};

use crate::common::{ALGORITHMS, MIB, assert_same, noise, sum_of_words, words};
use crate::driver::job;
use crate::gpu::Gpu;
use Collective::*;

#[derive(Clone, Copy, Debug)]
enum Collective {
    AllReduce,
    Broadcast,
    Reduce,
    AllGather,
    ReduceScatter,
    Gather,
    Scatter,
    AllToAll,
}

const COLLECTIVES: [Collective; 8] =
    [AllReduce, Broadcast, Reduce, AllGather, ReduceScatter, Gather, Scatter, AllToAll];

/// Where one rank keeps its buffers.
#[derive(Clone, Copy, Debug)]
enum Form {
    InPlace,
    OutOfPlace,
    Joined,
    FromHost,
    ToHost,
    Host,
}

const FORMS: [Form; 6] =
    [Form::InPlace, Form::Host, Form::OutOfPlace, Form::FromHost, Form::Joined, Form::ToHost];

impl Collective {
    fn call(self, world: &Group, buffers: &mut impl Buffers<f32>) -> Result<()> {
        let root = root(world);
        match self {
            AllReduce => world.all_reduce(buffers, Op::Avg),
            Broadcast => world.broadcast(buffers, root),
            Reduce => world.reduce(buffers, Op::Sum, root),
            AllGather => world.all_gather(buffers),
            ReduceScatter => world.reduce_scatter(buffers, Op::Sum),
            Gather => world.gather(buffers, root),
            Scatter => world.scatter(buffers, root),
            AllToAll => world.all_to_all(buffers),
        }
    }

    /// The lengths of this rank's input and output. In place, the buffer has the greater length.
    fn lengths(self, world: &Group, block: usize, whole: usize) -> (usize, usize) {
        let on_root = if world.rank() == root(world) { whole } else { 0 };
        match self {
            AllReduce | Broadcast | Reduce | AllToAll => (whole, whole),
            AllGather => (block, whole),
            ReduceScatter => (whole, block),
            Gather => (block, on_root),
            Scatter => (on_root, block),
        }
    }
}

fn root(world: &Group) -> usize {
    world.size() / 2
}

/// Their sum depends on the order in which it is taken.
fn floats(world: &Group, count: usize, iteration: usize) -> Vec<f32> {
    (0..count).map(|index| noise(world.rank(), index, iteration) as i32 as f32 / 7.0).collect()
}

#[track_caller]
fn assert_bits(found: &[f32], expected: &[f32], what: &str) {
    assert_same::<u32>(bytemuck::cast_slice(found), bytemuck::cast_slice(expected), what);
}

fn check(world: &Group, gpu: &Gpu, collective: Collective, form: Form, block: usize) -> Result<()> {
    let what = format!("{collective:?} of blocks of {block}, {form:?}, on {world:?}");
    let (inputs, outputs) = collective.lengths(world, block, block * world.size());
    let in_place = matches!(form, Form::InPlace | Form::Joined);
    let input = floats(world, if in_place { 0 } else { inputs }, 0);
    let mut output = floats(world, if in_place { inputs.max(outputs) } else { outputs }, 1);
    let mut expected = output.clone();
    if in_place {
        collective.call(world, &mut expected)?;
    } else {
        collective.call(world, &mut OutOfPlace(&input, &mut expected))?;
    }

    let (from, mut to) = (gpu.upload(&input), gpu.upload(&output));
    match form {
        Form::InPlace => collective.call(world, &mut Cuda(&mut to))?,
        Form::OutOfPlace => collective.call(world, &mut OutOfPlace(Cuda(&from), Cuda(&mut to)))?,
        Form::FromHost => collective.call(world, &mut OutOfPlace(&input, Cuda(&mut to)))?,
        Form::ToHost => collective.call(world, &mut OutOfPlace(Cuda(&from), &mut output))?,
        Form::Host => collective.call(world, &mut OutOfPlace(&input, &mut output))?,
        Form::Joined => {
            let (first, rest) = output.split_at(output.len() / (3 + world.rank()));
            let (second, third) = rest.split_at(rest.len().min(1));
            let mut pieces = [first, &[], second, third].map(|piece| gpu.upload(piece));
            collective.call(world, &mut Joined(pieces.iter_mut().map(Cuda).collect()))?;
            output = pieces.iter().flat_map(|piece| gpu.download(piece)).collect();
        }
    }
    if matches!(form, Form::InPlace | Form::OutOfPlace | Form::FromHost) {
        output = gpu.download(&to);
    }
    assert_bits(&output, &expected, &what);
    assert_bits(&gpu.download(&from), &input, &format!("the input of {what}"));
    Ok(())
}

#[test]
fn every_collective_works_in_and_out_of_place() {
    for size in 1..=4 {
        job(size).run(|world| {
            let gpu = Gpu::new();
            for collective in COLLECTIVES {
                for block in [0, 1, 1001, 100_003] {
                    check(&world, &gpu, collective, Form::InPlace, block)?;
                    check(&world, &gpu, collective, Form::OutOfPlace, block)?;
                }
            }
            Ok(())
        });
    }
}

#[test]
fn ranks_need_not_keep_their_buffers_alike() {
    for size in [1, 3] {
        job(size).run(|world| {
            let gpu = Gpu::new();
            for collective in COLLECTIVES {
                for turn in 0..FORMS.len() {
                    let form = FORMS[(turn + world.rank()) % FORMS.len()];
                    check(&world, &gpu, collective, form, 5)?;
                    check(&world, &gpu, collective, form, 70_001)?;
                }
            }
            Ok(())
        });
    }
}

#[test]
fn every_collective_works_on_more_than_a_slab() {
    job(3).run(|world| {
        let gpu = Gpu::new();
        for (turn, collective) in COLLECTIVES.into_iter().enumerate() {
            let form = FORMS[(turn + 2 * world.rank()) % FORMS.len()];
            check(&world, &gpu, collective, form, 3 * MIB / 2 + 1)?;
        }
        Ok(())
    });
}

#[test]
fn every_algorithm_works() {
    for (_, name) in ALGORITHMS {
        job(3).env("RINGWAY_ALGO", name).run(|world| {
            let (gpu, form) = (Gpu::new(), FORMS[2 * world.rank()]);
            let check = |collective| check(&world, &gpu, collective, form, 400_001);
            [AllReduce, Broadcast, Reduce].into_iter().try_for_each(check)
        });
    }
}

#[test]
fn blocks_may_be_uneven() {
    job(3).run(|world| {
        let (gpu, counts) = (Gpu::new(), [1_300_001, 7, 0]);
        for collective in [AllGather, ReduceScatter, Gather, Scatter] {
            let (inputs, outputs) =
                collective.lengths(&world, counts[world.rank()], counts.iter().sum());
            let mut expected = floats(&world, inputs.max(outputs), 0);
            let mut values = gpu.upload(&expected);
            collective.call(&world, &mut Uneven(&mut expected, counts))?;
            collective.call(&world, &mut Uneven(Cuda(&mut values), counts))?;
            assert_bits(&gpu.download(&values), &expected, &format!("{collective:?}"));
        }

        let count = |from: usize, to: usize| (2 * from + to) % 4 * 200_003;
        let sent = [0, 1, 2].map(|to| count(world.rank(), to));
        let received = [0, 1, 2].map(|from| count(from, world.rank()));
        let input = floats(&world, sent.iter().sum(), 0);
        let mut expected = floats(&world, received.iter().sum(), 1);
        let (from, mut to) = (gpu.upload(&input), gpu.upload(&expected));
        world.all_to_all(&mut OutOfPlace(Uneven(&input, sent), Uneven(&mut expected, received)))?;
        let to_device = Uneven(Cuda(&mut to), received);
        world.all_to_all(&mut OutOfPlace(Uneven(Cuda(&from), sent), to_device))?;
        assert_bits(&gpu.download(&to), &expected, "all_to_all");
        Ok(())
    });
}

#[test]
fn a_view_leaves_its_neighbours_alone() {
    job(2).run(|world| {
        let (gpu, count) = (Gpu::new(), 300_000);
        let padded = |middle: Vec<u32>| [vec![1; 3], middle, vec![2; 5]].concat();
        let mut values = gpu.upload(&padded(words(world.rank(), count, 0)));
        let mut total = gpu.upload(&padded(vec![0; count]));
        let (from, to) = (values.slice(3..3 + count), total.slice_mut(3..3 + count));
        world.all_reduce(&mut OutOfPlace(Cuda(from), Cuda(to)), Op::Sum)?;
        world.all_reduce(&mut Cuda(values.slice_mut(3..3 + count)), Op::Sum)?;
        for found in [values, total] {
            assert_same(&gpu.download(&found), &padded(sum_of_words(2, count, 0)), "a view");
        }
        Ok(())
    });
}

#[test]
fn started_operations_give_their_slices_back() {
    job(3).run(|world| {
        let gpu = Gpu::new();
        let start = |(iteration, count)| {
            let values = gpu.upload(&words(world.rank(), count, iteration));
            world.start().all_reduce(Cuda(values), Op::Sum)
        };
        let pending: Vec<_> = [MIB, 0, 1, 70_000, MIB].into_iter().enumerate().map(start).collect();
        // An operation whose handle is dropped still takes place, and frees its slice afterwards.
        drop(start((9, MIB)));
        for (iteration, pending) in pending.into_iter().enumerate().rev() {
            let Cuda(values) = pending.wait()?;
            gpu.assert_sum(&world, &values, iteration);
        }
        gpu.check_all_reduce(&world, 10, 0)
    });
}
