//! What the counters say of calls, waiting and bytes.

use std::time::Duration;

use ringway::{Group, Op};

use crate::common::MIB;
use crate::common::threads::{each, local};

fn traffic(group: &Group) -> [u64; 2] {
    let links = group.counters().unwrap().links;
    let rails = links.iter().flat_map(|link| &link.rails);
    rails.fold([0, 0], |[sent, received], rail| [sent + rail.sent, received + rail.received])
}

#[test]
fn large_collectives_send_within_2_percent_of_the_least_possible() {
    let mut misses = Vec::new();
    for size in [2, 3, 4, 7] {
        for (name, passes) in [("all_reduce", 2), ("reduce_scatter", 1), ("all_gather", 1)] {
            let (groups, block) = (local(size), 8 * MIB / size / 4);
            each(&groups, |group| {
                let mut values = vec![1f32; block * size];
                let result = match name {
                    "all_reduce" => group.all_reduce(&mut values, Op::Sum),
                    "reduce_scatter" => group.reduce_scatter(&mut values, Op::Sum),
                    _ => group.all_gather(&mut values),
                };
                result.unwrap();
            });
            let least = (passes * (size - 1) * block * 4) as f64;
            let ratios: Vec<_> =
                groups.iter().flat_map(traffic).map(|bytes| bytes as f64 / least).collect();
            println!("{name} on {size}: {:.5}", ratios.iter().copied().fold(0.0, f64::max));
            if !ratios.iter().all(|ratio| (1.0..=1.02).contains(ratio)) {
                misses.push(format!("{name} on {size}: {ratios:.3?}"));
            }
        }
    }
    assert!(misses.is_empty(), "{misses:#?}");
}

#[test]
fn calls_and_waiting_are_counted() {
    let groups = local(2);
    each(&groups, |group| {
        group.barrier().unwrap();
        group.start().barrier().wait().unwrap();
        assert_eq!(group.counters().unwrap().calls, 2);
    });
    let before = groups[0].counters().unwrap();
    groups[0].with_timeout(Duration::from_millis(100)).recv(&mut [0u8], 1, 0).unwrap_err();
    let after = groups[0].counters().unwrap();
    assert_eq!(after.calls, 3);
    assert!(after.waiting > before.waiting);
    assert_eq!(Vec::from_iter(after.links.iter().map(|link| link.peer)), [1]);
}
