//! The results of a run. These types are the JSON format: see docs/commands.md before changing one.

use std::collections::{BTreeMap, BTreeSet};

use crate::{Group, LinkCounters, Op, Transport};
use serde::Serialize;

use super::args::{Args, Sizes, name_of};
use super::collective::Case;
use crate::command::gpus::Gpu;

#[derive(Serialize)]
pub struct Report {
    version: u32,
    pub ringway: &'static str,
    pub collective: String,
    device: String,
    sizes: Sizes,
    iterations: usize,
    warmups: usize,
    checks: usize,
    pub ranks: Vec<Rank>,
    /// `None` until the first row.
    pub links: Option<Links>,
    rows: Vec<Row>,
    /// `None` if nothing is checked.
    pub wrong: Option<u64>,
    pub average_busbw_gb_s: f64,
    #[serde(skip)]
    timings: u64,
}

#[derive(Serialize)]
pub struct Rank {
    pub rank: usize,
    pub pid: u32,
    pub host: String,
    /// `None` if the buffers are in the host's memory.
    pub gpu: Option<Gpu>,
    /// The interfaces and RDMA ports that its links use.
    pub interfaces: Vec<String>,
}

/// How many links of each kind the job has made.
#[derive(Serialize)]
pub struct Links(pub BTreeMap<String, u64>);

impl Links {
    fn count(world: &Group) -> crate::Result<Self> {
        let mut counts = [0u64; Transport::ALL.len()];
        // Run the allreduce once before counting, since it may make links of its own.
        world.all_reduce(&mut counts, Op::Sum)?;
        let links = world.counters()?.links;
        for (count, kind) in counts.iter_mut().zip(Transport::ALL) {
            let is = |link: &&LinkCounters| link.rails.iter().any(|rail| rail.transport == kind);
            *count = links.iter().filter(|link| link.peer > world.rank()).filter(is).count() as u64;
        }
        world.all_reduce(&mut counts, Op::Sum)?;
        let used = Transport::ALL.iter().zip(counts).filter(|(_, count)| *count > 0);
        Ok(Self(used.map(|(kind, count)| (kind.to_string(), count)).collect()))
    }
}

impl Report {
    pub fn new(args: &Args, world: &Group, gpus: Vec<Gpu>) -> Self {
        let mut gpus = gpus.into_iter();
        let describe = |rank| {
            let member = world.member(rank)?;
            Some(Rank {
                rank,
                pid: member.pid(),
                host: member.host().to_owned(),
                gpu: gpus.next(),
                interfaces: Vec::new(),
            })
        };
        Self {
            version: 1,
            ringway: env!("CARGO_PKG_VERSION"),
            collective: name_of(args.collective),
            device: name_of(args.device),
            sizes: args.sizes(),
            iterations: args.iterations,
            warmups: args.warmups,
            checks: args.checks,
            ranks: (0..world.size()).filter_map(describe).collect(),
            links: None,
            rows: Vec::new(),
            wrong: None,
            average_busbw_gb_s: 0.0,
            timings: 0,
        }
    }

    /// Notes the links that the ranks have made so far. All ranks must call it.
    pub fn survey_links(&mut self, world: &Group) -> crate::Result<()> {
        // Exchange once before looking, since that may make links of its own.
        world.all_gather_bytes(&[0])?;
        self.links = Some(Links::count(world)?);
        let links = world.counters()?.links;
        let rails = links
            .iter()
            .flat_map(|link| &link.rails)
            .filter(|rail| rail.transport != Transport::Shm);
        // A path begins with the name of its interface or port.
        let names = BTreeSet::from_iter(rails.filter_map(|rail| {
            rail.path.split(if rail.transport == Transport::Verbs { ' ' } else { ',' }).next()
        }));
        let all = world.all_gather_bytes(Vec::from_iter(names).join("\n").as_bytes())?;
        for (rank, names) in self.ranks.iter_mut().zip(all) {
            rank.interfaces = String::from_utf8_lossy(&names).lines().map(String::from).collect();
        }
        Ok(())
    }

    /// Counts a row in the totals. It is stored only if `keep`, since a run may be endless.
    pub fn add(&mut self, row: Row, keep: bool) {
        for timing in std::iter::once(&row.out_of_place).chain(&row.in_place) {
            self.timings += 1;
            let change = timing.busbw_gb_s - self.average_busbw_gb_s;
            self.average_busbw_gb_s += change / self.timings as f64;
            self.wrong = timing.wrong.map(|wrong| wrong.saturating_add(self.wrong()));
        }
        if keep {
            self.rows.push(row);
        }
    }

    pub fn wrong(&self) -> u64 {
        self.wrong.unwrap_or(0)
    }

    /// The sets of ranks that share a GPU.
    pub fn sharing_a_gpu(&self) -> Vec<Vec<usize>> {
        let mut users = BTreeMap::<_, Vec<_>>::new();
        for Rank { rank, host, gpu, .. } in &self.ranks {
            if let Some(gpu) = gpu {
                users.entry((host, &gpu.uuid)).or_default().push(*rank);
            }
        }
        let mut sets: Vec<_> = users.into_values().filter(|ranks| ranks.len() > 1).collect();
        sets.sort();
        sets
    }

    pub fn ranks_on_host_of(&self, rank: usize) -> usize {
        self.ranks.iter().filter(|other| other.host == self.ranks[rank].host).count()
    }
}

#[derive(Serialize)]
pub struct Row {
    pub bytes: usize,
    pub count: usize,
    #[serde(rename = "type")]
    pub datatype: String,
    pub op: Option<String>,
    pub root: Option<usize>,
    pub out_of_place: Timing,
    /// `None` if the collective has no such form.
    pub in_place: Option<Timing>,
}

#[derive(Serialize)]
pub struct Timing {
    pub time_us: f64,
    pub algbw_gb_s: f64,
    pub busbw_gb_s: f64,
    pub wrong: Option<u64>,
}

impl Timing {
    /// From what all ranks together measured.
    pub fn new(case: &Case, seconds: f64, wrong: Option<u64>) -> Self {
        // A coarse clock can miss a call altogether.
        let algbw_gb_s = if seconds > 0.0 { case.bytes() as f64 / seconds / 1e9 } else { 0.0 };
        let busbw_gb_s = algbw_gb_s * case.collective.bus_factor(case.ranks);
        Self { time_us: seconds * 1e6, algbw_gb_s, busbw_gb_s, wrong }
    }
}

impl Row {
    pub fn new(case: &Case, out_of_place: Timing, in_place: Option<Timing>) -> Self {
        Self {
            bytes: case.bytes(),
            count: case.count,
            datatype: name_of(case.datatype),
            op: case.collective.reduces().then(|| name_of(case.op)),
            root: case.collective.has_root().then_some(case.root),
            out_of_place,
            in_place,
        }
    }
}
