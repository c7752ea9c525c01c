//! The end of start-up: each host's lowest rank makes the host's region, and hands it to the others.
//!
//! The names of the ranks' sockets and the secrets come from the job's id and its key, so nothing needs to be sent
//! but how each step went. If one fails on any rank, its whole host goes without.

use std::collections::BTreeMap;
use std::io;

use ringway_base::{Fault, codec, text};
use ringway_bootstrap::Rendezvous;
use ringway_control::Roster;
use ringway_control::dial::Dialler;
use ringway_transport::shm::Secret;
use ringway_transport::shm::region::{Datagrams, Geometry, MAX_RANKS, Region};

/// The hosts that have a region, by network stack: the ranks that share it.
#[derive(Default)]
pub(super) struct Regions(BTreeMap<u64, Vec<u32>>);

impl Regions {
    /// The size of the smallest slot, if all `members` that have a host in common also have its region.
    pub(super) fn slot_bytes(&self, members: &[u32], roster: &Roster) -> Option<usize> {
        let mut hosts = BTreeMap::<u64, Vec<u32>>::new();
        members
            .iter()
            .for_each(|&rank| hosts.entry(roster.host(rank).stack).or_default().push(rank));
        let slot_bytes = |(stack, ranks): (u64, Vec<u32>)| {
            let sharers = self
                .0
                .get(&stack)
                .filter(|all| ranks.iter().all(|rank| all.binary_search(rank).is_ok()))?;
            Some(Geometry::new(sharers.len()).slot_bytes())
        };
        hosts.into_iter().filter(|(_, ranks)| ranks.len() > 1).map(slot_bytes).min()?
    }

    fn planned(roster: &Roster) -> Self {
        let mut hosts = BTreeMap::<u64, Vec<u32>>::new();
        for rank in (0..roster.size()).filter(|&rank| roster.member(rank).media.shm) {
            hosts.entry(roster.host(rank).stack).or_default().push(rank);
        }
        hosts.retain(|_, ranks| (2..=MAX_RANKS).contains(&ranks.len()));
        Self(hosts)
    }

    /// Tells all ranks how a step went here, and drops the hosts on which it has failed.
    fn agree<T>(
        &mut self,
        step: Result<Option<io::Result<T>>, Fault>,
        dialler: &Dialler,
        rendezvous: &mut Rendezvous<'_>,
    ) -> Result<Option<T>, Fault> {
        let failure = step.iter().flatten().find_map(|step| step.as_ref().err());
        if let Some(error) = failure {
            let why = text::printable(&error.to_string(), 512);
            dialler.log.info(format_args!("collectives within this host will be slower, since its ranks cannot share memory: {why}"));
        }
        let flag = step.as_ref().map(|_| vec![1; failure.is_some().into()]).map_err(Fault::clone);
        let failed = rendezvous.exchange(flag, |flags| {
            Ok(codec::encode(&Vec::from_iter(
                (0_u32..).zip(flags).filter(|(_, flag)| !flag.is_empty()).map(|(rank, _)| rank),
            )))
        })?;
        let failed: Vec<u32> = codec::decode(&failed).unwrap_or_default();
        self.0.retain(|_, ranks| !failed.iter().any(|rank| ranks.binary_search(rank).is_ok()));
        Ok(step?.and_then(Result::ok).filter(|_| self.of(dialler).is_some()))
    }

    /// The ranks with which this one shares a region, itself included.
    fn of(&self, dialler: &Dialler) -> Option<&[u32]> {
        let ranks = self.0.get(&dialler.roster.host(dialler.me).stack)?;
        ranks.contains(&dialler.me).then_some(ranks)
    }
}

/// Returns which hosts have a region, and this rank's. The first exchange also carries how the stage `before` went.
pub(super) fn set_up(
    dialler: &Dialler,
    before: Result<(), Fault>,
    rendezvous: &mut Rendezvous<'_>,
) -> Result<(Regions, Option<Region>), Fault> {
    let mut regions = Regions::planned(&dialler.roster);
    let ranks = regions.of(dialler).unwrap_or_default().to_vec();
    let derive = |purpose: &[u8], rank: u32| -> Secret {
        let digest = dialler.key.digest(&[b"region", purpose, &rank.to_le_bytes()]);
        std::array::from_fn(|index| digest[index])
    };
    let bind = |index| Datagrams::bind(ranks.iter().map(|&rank| derive(b"name", rank)), index);
    let doorbell = regions.agree(
        before.map(|()| ranks.binary_search(&dialler.me).ok().map(bind)),
        dialler,
        rendezvous,
    )?;
    if regions.0.is_empty() {
        return Ok((regions, None));
    }

    let geometry = || Geometry::new(ranks.len());
    let give = |doorbell: &Datagrams| {
        let file = Region::create(&geometry())?;
        (0..)
            .zip(&ranks)
            .try_for_each(|(index, &rank)| doorbell.give(index, &file, derive(b"secret", rank)))
    };
    regions.agree(
        Ok(doorbell.as_ref().filter(|_| ranks[0] == dialler.me).map(give)),
        dialler,
        rendezvous,
    )?;

    let take = |doorbell: Datagrams| {
        let file = doorbell.take(derive(b"secret", dialler.me))?;
        Region::open(&file, geometry(), &ranks, dialler.me, Box::new(doorbell))
    };
    let taken = doorbell.filter(|_| regions.of(dialler).is_some()).map(take);
    let region = regions.agree(Ok(taken), dialler, rendezvous)?;
    if region.is_some() {
        dialler.log.info(format_args!(
            "collectives among {} run in shared memory",
            text::ranks(ranks.iter().copied())
        ));
    }
    Ok((regions, region))
}
