//! Wrong calls on tensors. Every rank must get an error, and none may be left waiting.

use candle_core::{DType, Device, Tensor, Var};
use ringway_candle::ringway::{self, Op};
use ringway_candle::{Error, ErrorKind, Result, TensorGroup};

use crate::{on_ranks, random, values};

const CPU: &Device = &Device::Cpu;
const ARGUMENT: ErrorKind = ErrorKind::Group(ringway::ErrorKind::Argument);

fn tiny_floats() -> Tensor {
    Tensor::zeros(2, DType::F8E4M3, CPU).unwrap()
}

#[track_caller]
fn error_with<T: std::fmt::Debug>(result: Result<T>, text: &str) -> Error {
    let error = result.unwrap_err();
    assert!(error.to_string().contains(text), "{error}");
    error
}

#[track_caller]
fn assert_usable(group: &TensorGroup) {
    let sum = group.all_reduce(&Tensor::new(1f32, CPU).unwrap(), Op::Sum).unwrap();
    assert_eq!(values(&sum), [group.size() as f32]);
}

#[test]
fn a_call_that_every_rank_refuses_leaves_the_group_usable() {
    on_ranks(2, |group| {
        let (tensor, deep) = (random(0, &[2]), random(0, &[1; 13]));
        let cases = [
            (group.all_reduce(&tiny_floats(), Op::Sum), "f8e4m3 cannot travel"),
            (group.all_reduce(&tensor, Op::Xor), "all_reduce"),
            (group.all_gather(&tensor, 1), "no such dimension"),
            (group.all_gather(&deep, 0), "13 dimensions"),
            (group.reduce_scatter(&tensor, 1, Op::Sum), "no such dimension"),
            (group.split(&tensor, 1), "no such dimension"),
            (group.broadcast(Some(&tensor), 2, CPU), "root 2 is outside"),
            (group.recv(2, 0, CPU), "rank 2 is outside"),
        ];
        for (result, text) in cases {
            assert_eq!(error_with(result, text).kind(), ARGUMENT);
        }
        assert_usable(group);
        Ok(())
    });
}

#[test]
fn the_others_learn_why_one_rank_refused() {
    type Case = fn(&TensorGroup) -> Result<Tensor>;
    let cases: [(Case, &str); 4] = [
        (
            |group| group.all_reduce(&[random(0, &[2]), tiny_floats()][group.rank()], Op::Sum),
            "f8e4m3",
        ),
        (|group| group.all_gather(&random(0, &[2]), group.rank()), "no such dimension"),
        (
            |group| group.reduce_scatter(&random(0, &[2]), group.rank(), Op::Sum),
            "no such dimension",
        ),
        (|group| group.broadcast(None, 1, CPU), "the root passed no tensor"),
    ];
    for (call, text) in cases {
        on_ranks(2, |group| {
            assert_eq!(error_with(call(group), text).ranks(), [1]);
            // A rank that left at once would end the other's wait too.
            assert!(group.group().barrier().is_err());
            Ok(())
        });
    }
}

#[test]
fn tensors_or_calls_that_differ_are_an_error_on_every_rank() {
    on_ranks(3, |group| {
        let is_odd = group.rank() == 0;
        let (square, turned) =
            (random(0, &[3, 3]), random(0, if is_odd { &[6, 3] } else { &[3, 6] }));
        let typed = square.to_dtype(if is_odd { DType::F64 } else { DType::F32 })?;
        let deeper = if is_odd { square.unsqueeze(2)? } else { square.clone() };
        let cases = [
            (
                group.all_gather(&turned, 0),
                ErrorKind::Structure,
                "rank 0: all_gather along dimension 0, f32 [6, 3]",
            ),
            (group.all_gather(&typed, 0), ErrorKind::Structure, "f64"),
            (group.all_gather(&deeper, 0), ErrorKind::Structure, "[3, 3, 1]"),
            (group.reduce_scatter(&turned, 0, Op::Sum), ErrorKind::Structure, "[6, 3]"),
            (
                group.reduce_scatter(&square, usize::from(is_odd), Op::Sum),
                ErrorKind::Calls,
                "dimension 1",
            ),
            (
                group.broadcast(Some(&square), usize::from(is_odd), CPU),
                ErrorKind::Calls,
                "from rank 1",
            ),
        ];
        for (result, kind, text) in cases {
            let error = error_with(result, text);
            assert_eq!((error.kind(), error.ranks()), (kind, &[0][..]));
        }
        assert_usable(group);
        Ok(())
    });
}

#[test]
fn a_backward_pass_in_another_order_is_an_error() {
    on_ranks(3, |group| {
        let [a, b] = [0, 1].map(|seed| Var::from_tensor(&random(seed, &[4])).unwrap());
        let (a, b) = (group.all_reduce_gradient(&a)?, group.all_reduce_gradient(&b)?);
        let sum = if group.rank() == 2 { b + a } else { a + b }?;
        let error = sum.backward().unwrap_err().to_string();
        let lines = ["rank 0: the gradient of call #2, f32 [4]", "rank 2: the gradient of call #1"];
        assert!(lines.iter().all(|line| error.contains(line)), "{error}");
        assert_usable(group);
        Ok(())
    });
}

#[test]
fn a_gradient_that_the_ranks_divided_differently_is_an_error() {
    on_ranks(2, |group| {
        let square = Var::from_tensor(&random(0, &[4, 4]))?;
        let error = group.split(&square, group.rank())?.sum_all()?.backward().unwrap_err();
        assert!(error.to_string().contains("rank 1: the gradient of call #1 along dimension 1"));
        Ok(())
    });
}

#[test]
fn a_tensor_too_large_for_memory_fails_its_receive() {
    on_ranks(2, |group| {
        let mut description = [0; 17];
        description[..6].copy_from_slice(&[5, 0, 0, 1, 1, 1u64 << 60]);
        match group.rank() {
            0 => group.group().send(&[description], 1, 0).unwrap(),
            _ => assert_eq!(error_with(group.recv(0, 0, CPU), "no memory").ranks(), [1]),
        }
        assert!(group.group().barrier().is_err());
        Ok(())
    });
}

#[test]
fn a_refused_send_fails_its_receive_and_no_other() {
    on_ranks(2, |group| {
        let error = match group.rank() {
            0 => error_with(group.send(&tiny_floats(), 1, 0), "f8e4m3"),
            _ => error_with(group.recv(0, 0, CPU), "cannot be sent"),
        };
        assert_eq!((error.kind(), error.ranks()), (ARGUMENT, &[0][..]));
        match group.rank() {
            0 => group.send(&Tensor::new(&[5u32], CPU)?, 1, 0)?,
            _ => assert_eq!(values(&group.recv(0, 0, CPU)?), [5.0]),
        }
        Ok(())
    });
}

#[test]
fn a_message_that_describes_no_tensor_fails_the_group() {
    on_ranks(2, |group| {
        match group.rank() {
            0 => group.group().send(&[[u64::MAX; 17]], 1, 0).unwrap(),
            _ => assert_eq!(error_with(group.recv(0, 0, CPU), "description").ranks(), [0]),
        }
        assert!(group.group().barrier().unwrap_err().to_string().contains("description"));
        Ok(())
    });
}
