//! Real regions for the simulated hosts, with so few and so small slots that they often run out.

use std::collections::BTreeMap;
use std::task::Waker;

use ringway_transport::shm::region::{Doorbell, Geometry, Region};

use super::Simulator;

/// The wakers of a region's ranks.
struct Wakers(Vec<Waker>);

impl Doorbell for Wakers {
    fn ring(&self, rank: usize) {
        self.0[rank].wake_by_ref();
    }
}

impl Simulator {
    pub(super) fn make_regions(&mut self) {
        let Some((slots, slot_bytes)) = self.cluster.slots else { return };
        let mut hosts = BTreeMap::<u32, Vec<u32>>::new();
        (0..)
            .zip(&self.cluster.hosts)
            .for_each(|(rank, &host)| hosts.entry(host).or_default().push(rank));
        for ranks in hosts.into_values() {
            let geometry = Geometry::with_sizes(ranks.len(), slots, slots.div_ceil(2), slot_bytes);
            let file = Region::create(&geometry).unwrap();
            for &rank in &ranks {
                let doorbell =
                    Box::new(Wakers(ranks.iter().map(|&rank| self.waker(rank)).collect()));
                let region = Region::open(&file, geometry, &ranks, rank, doorbell).unwrap();
                self.rank(rank).engine.set_region(region);
            }
        }
    }
}
