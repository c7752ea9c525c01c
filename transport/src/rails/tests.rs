use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::Estimate::{Measured, Nominal};
use super::balance::{Meter, quickest, share};
use super::striped::{Rail, Striped};
use crate::connection::{Batching, ByteStream, Medium, PathInfo, Readiness};
use crate::sys::Delivery;

/// Reads back what it was given, a few bytes at a time.
#[derive(Clone)]
struct Pipe {
    /// What it holds, and how much has been read.
    state: Arc<Mutex<(VecDeque<u8>, u64)>>,
    /// A pipe with none has been reset.
    capacity: usize,
}

impl ByteStream for Pipe {
    fn write(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        if self.capacity == 0 {
            return Err(io::ErrorKind::ConnectionReset.into());
        }
        let bytes = &mut self.state.lock().0;
        let before = bytes.len();
        bytes.extend(parts.iter().flat_map(|part| part.iter()).take(self.capacity - before));
        Ok(bytes.len() - before)
    }

    fn read<'a>(
        &'a mut self,
        direct: &mut [u8],
        spare: &'a mut [u8],
    ) -> io::Result<(usize, &'a [u8])> {
        let (bytes, read) = &mut *self.state.lock();
        let (placed, spared) = (io::Read::read(bytes, direct)?, 0);
        let spared = if placed == direct.len() { io::Read::read(bytes, spare)? } else { spared };
        *read += (placed + spared) as u64;
        Ok((placed, &spare[..spared]))
    }
}

impl Batching for Pipe {}

impl Readiness for Pipe {}

impl PathInfo for Pipe {
    fn medium(&self) -> Medium {
        Medium::Tcp
    }

    fn path(&self) -> &str {
        "a pipe"
    }
}

impl Rail for Pipe {
    fn delivery(&self) -> Delivery {
        Delivery { acknowledged: self.state.lock().1, ..Delivery::default() }
    }
}

fn striped(capacities: &[usize]) -> Striped<Pipe> {
    Striped::new(
        capacities
            .iter()
            .map(|&capacity| (Pipe { state: Arc::default(), capacity }, Nominal(1000)))
            .collect(),
    )
}

#[test]
fn bytes_that_one_rail_took_are_counted_although_the_next_rail_has_failed() {
    let (mut connection, bytes) = (striped(&[200_000, 0]), [7; 50_000]);
    let taken = connection.write(&[IoSlice::new(&bytes)]).unwrap();
    assert!(taken > 0 && taken as u64 == connection.rails()[0].sent, "{taken}");
    let error = connection.write(&[IoSlice::new(&bytes[taken..])]).unwrap_err();
    assert_eq!(error.kind(), io::ErrorKind::ConnectionReset);
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 48, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
    })]

    /// A write may offer less than the one before was told it could, as after a failed call.
    #[test]
    fn the_stream_is_whole_however_it_is_cut(
        capacities in prop::collection::vec(prop_oneof![3..9usize, 1000..200_000usize], 2..5),
        offers in prop::collection::vec(prop_oneof![1..200usize, 10_000..400_000usize], 1..6),
        direct in prop_oneof![Just(0), 1..50_000usize],
    ) {
        let stream: Vec<u8> = (0..300_000u32).map(|at| (at % 251) as u8).collect();
        let (mut connection, mut sent, mut arrived) = (striped(&capacities), 0, Vec::<u8>::new());
        let (mut direct, mut spare) = (vec![0; direct], [0; 5000]);
        for offer in offers.iter().cycle() {
            let (first, second) = stream[sent..stream.len().min(sent + offer)].split_at(usize::from(sent < 100));
            sent += connection.write(&[IoSlice::new(first), IoSlice::new(second)]).unwrap();
            let (placed, lent) = connection.read(&mut direct, &mut spare).unwrap();
            arrived.extend(direct[..placed].iter().chain(lent));
            if arrived.len() == stream.len() {
                break;
            }
        }
        prop_assert!(arrived == stream);
        prop_assert_eq!(connection.rails().iter().map(|rail| rail.received).sum::<u64>(), 300_000);
    }
}

#[test]
fn a_rail_that_does_not_exist_is_an_error() {
    let pipe = Pipe { state: Arc::new(Mutex::new(([1, 0, 0, 2].into(), 0))), capacity: 9 };
    let error = Striped::new(vec![(pipe.clone(), Nominal(1)), (pipe, Nominal(1))])
        .read(&mut [], &mut [0])
        .unwrap_err();
    assert_eq!(error.to_string(), "the peer named rail 2 of 2");
}

/// Keeps 1 MiB on its way over rails that all claim 10 Gbit/s, for 2.5 GiB in a model. Returns
/// the Mbit/s at which the stream arrives in order after the first tenth, and the meters.
fn transfer(mbps: &[f64]) -> (f64, Vec<Meter>) {
    const ROUND: usize = 256 << 10;
    let (start, mut now) = (Instant::now(), 0.0);
    let mut meters: Vec<_> =
        mbps.iter().map(|_| Meter::new(Nominal(10_000), Delivery::default())).collect();
    // For each rail, its bytes so far and when it will have delivered them.
    let (mut rails, mut arrivals) = (vec![(0.0, 0.0f64); mbps.len()], Vec::<f64>::new());
    while arrivals.len() < 10_000 {
        for ((meter, &(bytes, idle_at)), mbps) in meters.iter_mut().zip(&rails).zip(mbps) {
            let delivered = bytes - (idle_at - now).max(0.0) * mbps * 125e3;
            let busy = Duration::from_secs_f64(delivered.max(0.0) / mbps / 125e3);
            meter.read(
                Delivery { acknowledged: delivered as u64, busy, ..Delivery::default() },
                false,
            );
        }
        let shares = share(&mut meters, ROUND, start + Duration::from_secs_f64(now));
        assert_eq!(shares.iter().sum::<usize>(), ROUND);
        for (index, (bytes, idle_at)) in
            rails.iter_mut().enumerate().filter(|(index, _)| shares[*index] > 0)
        {
            meters[index].wrote(shares[index]);
            *bytes += shares[index] as f64;
            *idle_at = idle_at.max(now) + shares[index] as f64 / mbps[index] / 125e3;
        }
        arrivals.push(rails.iter().map(|rail| rail.1).fold(0.0, f64::max));
        now = arrivals.len().checked_sub(4).map_or(now, |oldest| arrivals[oldest]);
    }
    ((9000 * ROUND) as f64 / 125e3 / (arrivals[9999] - arrivals[999]), meters)
}

#[test]
fn rails_add_up_whatever_they_claim() {
    for mbps in [&[1000.0, 250.0][..], &[100.0, 1000.0], &[25e3; 4], &[400.0, 2000.0, 1000.0]] {
        let (speed, _) = transfer(mbps);
        assert!(speed > 0.97 * mbps.iter().sum::<f64>(), "{speed} of {mbps:?}");
    }
}

#[test]
fn a_very_slow_rail_costs_next_to_nothing_and_gets_no_small_messages() {
    for (mbps, fast) in [([1000.0, 10.0], 0), ([10.0, 1000.0], 1), ([100e3, 100.0], 0)] {
        let (speed, meters) = transfer(&mbps);
        assert!(speed > 0.97 * mbps[fast], "{speed} of {mbps:?}");
        assert_eq!(quickest(&meters), fast);
    }
}

#[test]
fn one_delayed_acknowledgement_does_not_suspend_a_rail_that_was_measured() {
    let mut meters = [1000, 250].map(|mbps| Meter::new(Measured(mbps), Delivery::default()));
    let late =
        Delivery { acknowledged: 32 << 10, busy: Duration::from_millis(40), ..Delivery::default() };
    meters[1].wrote(32 << 10);
    meters[1].read(late, false);
    assert!(share(&mut meters, 32 << 10, Instant::now())[1] > 4 << 10);
}
