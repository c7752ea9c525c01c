//! The core's calls on ranks that are threads, with a framework of plain vectors.

use ringway_replica::ringway::{self, Group, bf16, f16};
use ringway_replica::{Cause, Error, ErrorKind, Float, Parameter, Replica, Tensors};

#[derive(Default)]
struct Model {
    tensors: Vec<(Parameter, Option<Vec<u8>>)>,
    /// An `r` for each read and a `w` for each write.
    log: String,
    /// The index of each tensor that was read.
    reads: Vec<usize>,
    unreadable: Option<usize>,
}

impl Model {
    fn with(mut self, parameter: Parameter, bytes: Option<&[u8]>) -> Self {
        self.tensors.push((parameter, bytes.map(Vec::from)));
        self
    }

    fn with_f32(self, name: &str, values: &[f32]) -> Self {
        let parameter = Parameter::float(name, [values.len()], Float::F32);
        self.with(parameter, Some(bytemuck::cast_slice(values)))
    }

    fn values<T: bytemuck::Pod>(&self, index: usize) -> Option<Vec<T>> {
        self.tensors[index].1.as_deref().map(bytemuck::pod_collect_to_vec)
    }
}

impl Tensors for Model {
    fn describe(&mut self) -> Result<Vec<Parameter>, Cause> {
        Ok(self.tensors.iter().map(|(parameter, _)| parameter.clone()).collect())
    }

    fn is_present(&self, index: usize) -> bool {
        self.tensors[index].1.is_some()
    }

    fn read(&mut self, index: usize, bytes: &mut [u8]) -> Result<(), Cause> {
        if self.unreadable == Some(index) {
            return Err("the device is gone".into());
        }
        self.log.push('r');
        self.reads.push(index);
        bytes.copy_from_slice(self.tensors[index].1.as_ref().unwrap());
        Ok(())
    }

    fn write(&mut self, index: usize, bytes: &[u8]) -> Result<(), Cause> {
        self.log.push('w');
        self.tensors[index].1 = Some(bytes.to_vec());
        Ok(())
    }
}

/// What `body` returns on each of `size` ranks, with buckets that most tensors overflow.
fn on_ranks<T: Send>(size: usize, body: impl Fn(Replica) -> T + Sync) -> Vec<T> {
    let replica = |group| Replica::new(group).with_bucket_bytes(16);
    std::thread::scope(|scope| {
        let groups = Group::local(size).unwrap().into_iter();
        let ranks: Vec<_> = groups.map(|group| scope.spawn(|| body(replica(group)))).collect();
        ranks.into_iter().map(|rank| rank.join().unwrap()).collect()
    })
}

/// The error that four ranks all get from `call`, after which their group must still work.
fn common_error(call: impl Fn(&Replica) -> Result<(), Error> + Sync) -> Error {
    let mut errors = on_ranks(4, |replica| {
        let error = call(&replica).unwrap_err();
        replica.group().barrier().unwrap();
        error
    });
    let last = errors.pop().unwrap();
    for error in errors {
        assert_eq!((error.to_string(), error.ranks()), (last.to_string(), last.ranks()));
    }
    last
}

fn ramp(len: usize, offset: f32) -> Vec<f32> {
    (0..len).map(|i| i as f32 + offset).collect()
}

#[test]
fn a_broadcast_gives_all_the_values_of_rank_0() {
    on_ranks(3, |replica| {
        let rank = replica.rank();
        let mut model = Model::default()
            .with_f32("large", &ramp(101, rank as f32))
            .with_f32("empty", &[])
            .with(Parameter::opaque("odd", [19], "u8", 19), Some(&[rank as u8 + 1; 19]))
            .with(Parameter::opaque("mean", [], "u8", 1).with_check(false), Some(&[rank as u8]));
        replica.broadcast(&mut model).unwrap();
        assert_eq!(model.values(0), Some(ramp(101, 0.0)));
        assert_eq!((model.values(2), model.values(3)), (Some(vec![1u8; 19]), Some(vec![0u8])));
        replica.check(&mut model).unwrap();
    });
}

#[test]
fn gradients_of_every_type_and_size_are_averaged() {
    for bucket_bytes in [0, 20, 64, usize::MAX] {
        on_ranks(4, |replica| {
            let (replica, x) =
                (replica.clone().with_bucket_bytes(bucket_bytes), replica.rank() as f32);
            // The sum of the halves would overflow.
            let (half, brain) = ([f16::from_f32(32768.0 + 64.0 * x); 5], [bf16::from_f32(x); 3]);
            let double = [1e-12 + f64::from(x)];
            let mut model = Model::default()
                .with(Parameter::float("a", [5], Float::F16), Some(bytemuck::cast_slice(&half)))
                .with_f32("b", &ramp(101, x))
                .with(Parameter::float("c", [3], Float::Bf16), Some(bytemuck::cast_slice(&brain)))
                .with(Parameter::float("d", [], Float::F64), Some(bytemuck::cast_slice(&double)))
                .with(Parameter::opaque("e", [1], "u8", 1), Some(&[x as u8]))
                .with_f32("f", &ramp(37, -x));
            replica.average_gradients(&mut model).unwrap();
            assert_eq!(model.values(0), Some(vec![f16::from_f32(32864.0); 5]));
            assert_eq!(model.values(1), Some(ramp(101, 1.5)));
            assert_eq!(model.values(2), Some(vec![bf16::from_f32(1.5); 3]));
            assert!((model.values::<f64>(3).unwrap()[0] - 1.5 - 1e-12).abs() < 1e-14);
            assert_eq!(model.values(4), Some(vec![x as u8]));
            assert_eq!(model.values(5), Some(ramp(37, -1.5)));
        });
    }
}

#[test]
fn an_absent_gradient_counts_as_zeros_unless_no_rank_has_it() {
    on_ranks(4, |replica| {
        let (eights, here) = ([8f32; 30], replica.rank() == 2);
        let float = |name, len| Parameter::float(name, [len], Float::F32);
        let mut model = Model::default()
            .with_f32("all", &eights)
            .with(float("one", 30), here.then(|| bytemuck::cast_slice(&eights)))
            .with(float("none", 30), None)
            .with(Parameter::float("empty", [0], Float::F64), here.then_some(&[]));
        replica.average_gradients(&mut model).unwrap();
        assert_eq!(
            (model.values(0), model.values(1)),
            (Some(eights.to_vec()), Some(vec![2f32; 30]))
        );
        assert_eq!((model.values::<f32>(2), model.values::<f64>(3)), (None, Some(Vec::new())));
    });
}

#[test]
fn parameters_are_matched_by_name_and_not_by_place() {
    on_ranks(2, |replica| {
        let mut model = Model::default().with_f32("a", &[1.0]).with_f32("b", &[9.0]);
        model.tensors.rotate_left(replica.rank());
        replica.average_gradients(&mut model).unwrap();
        assert_eq!(model.values(replica.rank()), Some(vec![1f32]));
    });
}

#[test]
fn gradients_can_be_read_in_the_order_of_rank_0() {
    on_ranks(2, |replica| {
        let rank = replica.rank();
        let mut model = Model::default()
            .with_f32("c", &ramp(9, rank as f32))
            .with_f32("a", &[2.0 * rank as f32])
            .with_f32("b", &[4.0 * rank as f32]);
        model.tensors.rotate_right(rank);
        replica.average_gradients_in_order(&mut model).unwrap();
        assert_eq!(model.reads, [[0, 1, 2], [1, 2, 0]][rank]);
        let averages = model.reads.iter().map(|&index| model.values::<f32>(index).unwrap());
        assert_eq!(Vec::from_iter(averages), [ramp(9, 0.5), vec![1.0], vec![2.0]]);
    });
}

#[test]
fn reading_runs_ahead_of_writing_by_four_buckets() {
    on_ranks(2, |replica| {
        let mut model = (0..7).fold(Model::default(), |m, i| m.with_f32(&i.to_string(), &[0.0; 4]));
        replica.average_gradients(&mut model).unwrap();
        assert_eq!(model.log, "rrrrwrwrwrwwww");
    });
}

#[test]
fn models_that_differ_give_every_rank_the_same_error() {
    let f32s = |name, shape: &[usize]| Some(Parameter::float(name, shape, Float::F32));
    let cases = [
        (f32s("w", &[3, 2]), "w", "f32 [3, 2]"),
        (Some(Parameter::float("w", [2, 3], Float::Bf16)), "w", "bf16 [2, 3]"),
        (Some(Parameter::opaque("w", [2, 3], "i32", 24)), "w", "i32 [2, 3]"),
        (None, "w", "no such parameter"),
        (f32s("v\x1b\t\n", &[2, 3]), r"v\u{1b}\t\n", "f32 [2, 3]"),
        (f32s("", &[1]), "", "f32 [1]"),
    ];
    let calls = [Replica::broadcast, Replica::average_gradients, Replica::check];
    for (case, (odd, name, form)) in cases.into_iter().enumerate() {
        let odd_rank = case % 4;
        let error = common_error(|replica| {
            let mut model = Model::default().with_f32("a", &[0.0]).with_f32("z", &[0.0]);
            let parameter =
                if replica.rank() == odd_rank { odd.clone() } else { f32s("w", &[2, 3]) };
            model.tensors.extend(parameter.map(|parameter| (parameter, Some(vec![0; 24]))));
            let outcome = calls[case % 3](replica, &mut model);
            assert_eq!(model.log, "");
            outcome
        });
        let found = (error.kind(), error.parameter(), error.ranks());
        assert_eq!(found, (ErrorKind::Structure, Some(name), &[odd_rank][..]), "{error}");
        let text = error.to_string();
        let line = text.lines().find(|line| line.starts_with(&format!("  rank {odd_rank} (")));
        assert!(line.unwrap().contains(form) && text.contains(&format!("`{name}`")), "{text}");
    }
}

#[test]
fn a_check_names_the_values_that_differ_and_the_ranks() {
    let error = common_error(|replica| {
        let rank = replica.rank();
        let mut model = Model::default()
            .with(Parameter::opaque("a", [], "u8", 1).with_check(false), Some(&[rank as u8]))
            .with_f32("b", &[f32::NAN])
            .with_f32("c", &[1.0, [1f32.next_up(), 1.0, 1.0, 2.0][rank]])
            .with_f32("d", &[rank as f32]);
        replica.check(&mut model)
    });
    let found = (error.kind(), error.parameter(), error.ranks());
    assert_eq!(found, (ErrorKind::Values, Some("c"), &[0, 3][..]));
    let text = error.to_string();
    assert!(text.contains("ranks 1-2: ") && text.contains("1 more: d\n"), "{text}");
}

#[test]
fn different_calls_and_bucket_sizes_are_named() {
    let error = common_error(|replica| match replica.rank() {
        1 => replica.check(&mut Model::default()),
        2 => replica.clone().with_bucket_bytes(32).broadcast(&mut Model::default()),
        _ => replica.broadcast(&mut Model::default()),
    });
    assert_eq!((error.kind(), error.ranks()), (ErrorKind::Calls, &[1, 2][..]));
    let text = error.to_string();
    assert!(text.contains("check") && text.contains("32 bytes"), "{text}");
}

#[test]
fn errors_in_a_subgroup_number_ranks_within_the_job() {
    on_ranks(3, |world| {
        if world.rank() > 0 {
            let replica = Replica::new(world.group().subgroup(&[1, 2]).unwrap());
            let mut model = Model::default().with_f32("a", &[world.rank() as f32]);
            assert_eq!(replica.check(&mut model).unwrap_err().ranks(), [2]);
        }
        world.group().barrier().unwrap();
    });
}

#[test]
fn a_failure_of_the_framework_on_one_rank_reaches_all() {
    let errors = on_ranks(3, |replica| {
        let mut model = Model::default().with_f32("a", &[0.0; 50]).with_f32("b", &[0.0]);
        model.unreadable = (replica.rank() == 1).then_some(1);
        replica.average_gradients(&mut model).unwrap_err()
    });
    let aborted = ErrorKind::Group(ringway::ErrorKind::Aborted);
    for (error, kind) in errors.iter().zip([aborted, ErrorKind::Framework, aborted]) {
        assert_eq!((error.kind(), error.ranks()), (kind, &[1][..]));
        assert!(error.to_string().contains("cannot read `b`: the device is gone"), "{error}");
    }
}

#[test]
fn a_list_that_cannot_be_right_is_refused() {
    for odd in
        [Parameter::float("a", [1], Float::F32), Parameter::float("b", [1 << 62], Float::F64)]
    {
        on_ranks(1, |replica| {
            let mut model = Model::default().with_f32("a", &[0.0]).with(odd.clone(), None);
            assert_eq!(replica.check(&mut model).unwrap_err().kind(), ErrorKind::Framework);
        });
    }
}

#[test]
fn a_group_of_one_touches_no_tensor() {
    on_ranks(1, |replica| {
        let mut model = Model::default().with_f32("a", &[1.0]);
        for call in [Replica::broadcast, Replica::average_gradients, Replica::check] {
            call(&replica, &mut model).unwrap();
        }
        assert_eq!(model.log, "");
    });
}
