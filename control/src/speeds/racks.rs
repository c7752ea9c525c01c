//! Finding racks behind slow uplinks, on a network that joins all hosts.
//!
//! 1. **Screening.** Each host roughly times the next few hosts. The fastest tree that spans them has a slowest pair,
//!    which crosses an uplink if any pair does.
//! 2. **Confirming.** That pair and the fastest one are timed with care, while the network is quiet. Unless they clearly
//!    differ every time, the network is flat.
//! 3. **Sorting.** One fast sample puts two hosts in the same rack. Two sets of hosts stay apart after two slow ones.
//!
//! The number of trials that a host runs, one after another, grows with the logarithm of the number of hosts.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use ringway_base::Fault;

use super::{CLEARLY, Measure, Trial};
use crate::sets::Sets;

/// Every rank gets every sample, which in a larger job would cost more than the rest of start-up.
const MAX_HOSTS: usize = 1024;
/// The ratio in rough samples that calls for careful ones.
const SUSPICIOUS: u32 = 2;
/// How much faster than its path a rough sample can be, through a traffic shaper's burst.
const ROUGH_ERROR_MBPS: u32 = 300;
const CONFIRMATIONS: usize = 3;
/// How many slow samples keep two sets of hosts apart.
const SLOW_SAMPLES: usize = 2;
/// How many of the following sets a set is compared with. Hosts of one rack mostly have nearby ranks.
const MAX_COMPARED: usize = 32;

/// Two places in the list of hosts.
type Pair = (usize, usize);

/// Returns the racks as sets of places in `hosts`, or none if the network is flat.
pub(crate) fn find(hosts: &[u32], measure: &mut Measure<'_>) -> Result<Option<Sets>, Fault> {
    let count = hosts.len();
    if !(3..=MAX_HOSTS).contains(&count) {
        return Ok(None);
    }
    let mut time = |pairs: &[Pair], is_rough| {
        let trial = |&(a, b): &Pair| Trial { host: hosts[a], peer: hosts[b], ends: None, is_rough };
        let samples = measure(&Vec::from_iter(pairs.iter().map(trial)))?;
        Ok(Vec::from_iter(samples.into_iter().map(|sample| sample.map(|speed| speed.mbps))))
    };
    let levels = count.next_power_of_two().ilog2() as usize;
    let distances = 1..=(count / 2).min(2 * levels);
    let pairs =
        Vec::from_iter(distances.flat_map(|d| (0..count).map(move |a| (a, (a + d) % count))));
    let samples = time(&pairs, true)?.into_iter().zip(pairs);
    let mut screened = Vec::from_iter(samples.filter_map(|(mbps, pair)| Some((mbps?, pair))));
    screened.sort_by_key(|&(mbps, pair)| (Reverse(mbps), pair));

    let Some(threshold) = confirm(count, &screened, &mut time)? else { return Ok(None) };
    let mut racks = Sets::new(count);
    for &(_, (a, b)) in screened.iter().filter(|(mbps, _)| *mbps >= threshold + ROUGH_ERROR_MBPS) {
        racks.join(a, b);
    }
    let (mut slow, mut failed) = (Vec::new(), Vec::<Pair>::new());
    for _ in 0..6 * levels {
        let pairs = next_pairs(count, &mut racks, &slow);
        if pairs.is_empty() {
            break;
        }
        for (&(a, b), sample) in pairs.iter().zip(time(&pairs, false)?) {
            match sample {
                Some(mbps) if mbps >= threshold => drop(racks.join(a, b)),
                Some(_) => slow.push((a, b)),
                // A trial may work in the other direction. If it does not, nothing shows the two to be apart.
                None if failed
                    .iter()
                    .any(|&pair| sets_of(pair, &mut racks) == sets_of((a, b), &mut racks)) =>
                {
                    racks.join(a, b);
                }
                None => [&mut slow, &mut failed].into_iter().for_each(|list| list.push((a, b))),
            }
        }
    }
    Ok((1 < racks.count() && racks.count() < count).then_some(racks))
}

/// The speed that tells a pair within a rack from a pair across racks, if there are both. `screened` descends.
fn confirm(
    count: usize,
    screened: &[(u32, Pair)],
    time: &mut impl FnMut(&[Pair], bool) -> Result<Vec<Option<u32>>, Fault>,
) -> Result<Option<u32>, Fault> {
    let mut tree = Sets::new(count);
    let spanning = Vec::from_iter(screened.iter().filter(|(_, (a, b))| tree.join(*a, *b)));
    let (&[&(top, fastest), .., &(bottom, slowest)], 1) = (&spanning[..], tree.count()) else {
        return Ok(None);
    };
    if top < SUSPICIOUS * bottom {
        return Ok(None);
    }
    let (mut fast, mut slow) = (0, 0);
    for _ in 0..CONFIRMATIONS {
        let [Some(one), Some(other)] = time(&[fastest, slowest], false)?[..] else {
            return Ok(None);
        };
        (fast, slow) = (fast.max(one), slow.max(other));
        if fast.max(top.saturating_sub(ROUGH_ERROR_MBPS)) < CLEARLY * slow {
            return Ok(None);
        }
    }
    Ok((fast >= CLEARLY * slow).then(|| (fast * slow).isqrt().min(CLEARLY * slow)))
}

/// Pairs with no host in common, each between two sets that are not yet known to be apart.
fn next_pairs(count: usize, racks: &mut Sets, slow: &[Pair]) -> Vec<Pair> {
    let mut samples = BTreeMap::<Pair, usize>::new();
    for &pair in slow {
        *samples.entry(sets_of(pair, racks)).or_default() += 1;
    }
    let mut idle = BTreeMap::<usize, Vec<usize>>::new();
    (0..count).for_each(|host| idle.entry(racks.find(host)).or_default().push(host));
    let sets = Vec::from_iter(idle.keys().copied());
    let mut open = Vec::new();
    for distance in 1..=MAX_COMPARED {
        let pairs = sets.iter().copied().zip(sets.iter().copied().skip(distance));
        open.extend(pairs.map(|pair| (samples.get(&pair).copied().unwrap_or(0), pair)));
    }
    open.sort_by_key(|&(samples, _)| samples);
    let mut pairs = Vec::new();
    for (samples, (a, b)) in open.into_iter().filter(|&(samples, _)| samples < SLOW_SAMPLES) {
        if !idle[&a].is_empty() && !idle[&b].is_empty() {
            // A second sample is of other hosts where there are any, and in the other direction.
            let [a, b] = [a, b].map(|set| {
                let hosts = idle.entry(set).or_default();
                hosts.swap_remove(samples % hosts.len())
            });
            pairs.push(if samples % 2 == 0 { (a, b) } else { (b, a) });
        }
    }
    pairs
}

/// The sets of two hosts, lower first.
fn sets_of((a, b): Pair, racks: &mut Sets) -> Pair {
    let (a, b) = (racks.find(a), racks.find(b));
    (a.min(b), a.max(b))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::speeds::Speed;

    /// Each host's rack, by its first host, and the most trials that ran one after another.
    fn survey(count: usize, mut mbps: impl FnMut(&Trial) -> u32) -> (Option<Vec<usize>>, usize) {
        let mut steps = 0;
        let mut measure = |trials: &[Trial]| {
            let mut turns = vec![0; count];
            trials.iter().for_each(|trial| turns[trial.host as usize] += 1);
            steps += turns.into_iter().max().unwrap_or(0);
            Ok(trials
                .iter()
                .map(|trial| Some(Speed { mbps: mbps(trial).max(1), round_trip_us: 1 }))
                .collect())
        };
        let racks = find(&Vec::from_iter(0..count as u32), &mut measure).unwrap();
        (racks.map(|mut racks| (0..count).map(|host| racks.find(host)).collect()), steps)
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 300, rng_seed: RngSeed::Fixed(5), failure_persistence: None, ..ProptestConfig::default()
        })]

        /// A rough sample is anything from nothing to a burst above the truth, and a careful one is within a fifth.
        #[test]
        fn racks_in_any_order_are_found_through_noise_and_a_flat_network_is_not_split(
            racks in prop::collection::vec(0..4usize, 3..24),
            uplink in prop_oneof![Just(2000u32), Just(1100), 20..400u32],
            noise in prop::collection::vec(0..100u32, 97),
        ) {
            let mut noise = noise.into_iter().cycle();
            let (found, _) = survey(racks.len(), |trial| {
                let truth = if racks[trial.host as usize] == racks[trial.peer as usize] { 2000 } else { uplink };
                match (noise.next().unwrap(), trial.is_rough) {
                    (0..5, true) if truth == 2000 && racks.len() > 8 => 0,
                    (percent, true) => truth * (150 + percent) / 250 + percent,
                    (percent, false) => truth * (400 + percent) / 500,
                }
            });
            let firsts = Vec::from_iter(racks.iter().map(|rack| racks.iter().position(|one| one == rack).unwrap()));
            let count = firsts.iter().enumerate().filter(|(host, first)| host == *first).count();
            prop_assert_eq!(found, (uplink < 400 && 1 < count && count < racks.len()).then_some(firsts));
        }
    }

    #[test]
    fn one_slow_pair_and_a_difference_that_does_not_last_split_nothing() {
        assert_eq!(survey(8, |trial| if trial.host + trial.peer == 1 { 10 } else { 1000 }).0, None);
        let is_slow = |trial: &Trial| trial.is_rough && trial.host % 2 != trial.peer % 2;
        assert_eq!(survey(8, |trial| if is_slow(trial) { 10 } else { 1000 }).0, None);
    }

    #[test]
    fn the_time_grows_with_the_logarithm_of_the_hosts() {
        assert_eq!([16, 256, 1024].map(|count| survey(count, |_| 1000).1), [8, 16, 20]);
        let (racks, steps) =
            survey(1024, |trial| if trial.host / 32 == trial.peer / 32 { 9000 } else { 900 });
        assert_eq!(racks.unwrap(), Vec::from_iter((0..1024).map(|host| host / 32 * 32)));
        assert!(steps <= 40, "{steps}");
    }
}
