//! Panics on the thread that drives the engine.

use std::panic::panic_any;

use ringway::{Custom, ErrorKind, Op};

use crate::assert_error;
use crate::common::threads::{each, local};
use crate::common::{MIB, check_all_reduce};

#[test]
fn a_panic_in_one_ranks_function_is_named_by_all_and_spares_other_groups() {
    for started in [false, true] {
        each(&local(3), |world| {
            let (group, rank) = (world.subgroup(&[0, 1, 2]).unwrap(), world.rank());
            let add = Custom::new(
                move |a: u32, b: u32| if rank == 1 { panic!("on purpose") } else { a + b },
            );
            let mut values = vec![1u32; MIB];
            let error = if started {
                let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
                runtime.block_on(group.start().all_reduce(values, add)).unwrap_err()
            } else {
                group.all_reduce(&mut values, add).unwrap_err()
            };
            assert_error(&error, ErrorKind::Aborted, &["function panicked on rank 1"]);
            check_all_reduce(world, MIB, 0).unwrap();
        });
    }
}

/// The engine catches a function's panic, but not a second one from dropping that panic's payload.
#[test]
fn a_panic_within_the_engine_ends_every_wait_and_is_told_to_the_peers() {
    struct PanicsWhenDropped;
    impl Drop for PanicsWhenDropped {
        fn drop(&mut self) {
            panic!("on purpose");
        }
    }
    let groups = local(2);
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    let bystander = runtime.spawn(groups[0].start().recv([0u8], 1, 0));
    runtime.block_on(tokio::task::yield_now());
    let breaks = Custom::new(|_: u32, _: u32| panic_any(PanicsWhenDropped));
    let broken = groups[0].start().all_reduce(vec![1u32; MIB], breaks);
    let error = groups[1].all_reduce(&mut vec![1u32; MIB], Custom::new(|a: u32, b: u32| a + b));
    let error = error.and_then(|()| groups[1].all_reduce(&mut [1u8], Op::Sum)).unwrap_err();
    assert_error(&error, ErrorKind::RankLost, &["rank 0 (", "panic"]);
    assert_error(&broken.wait().unwrap_err(), ErrorKind::System, &["panic"]);
    assert_error(&runtime.block_on(bystander).unwrap().unwrap_err(), ErrorKind::System, &["panic"]);
}
