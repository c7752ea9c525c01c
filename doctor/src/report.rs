//! The report. These types are the JSON format too: see docs/doctor.md before changing one.

use serde::Serialize;

/// What the doctor found. Its `Display` is the text for a terminal. Every string in it is safe to print.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Report {
    pub(crate) version: u32,
    pub(crate) ringway: &'static str,
    /// In one word.
    pub verdict: Verdict,
    /// In one sentence.
    pub summary: String,
    /// How many ranks the job has.
    pub ranks: usize,
    /// The ranks that never arrived, or went away.
    pub missing_ranks: Vec<usize>,
    /// Whether only a sample of the pairs was tried.
    pub sampled: bool,
    /// The hosts, in order of their lowest rank. Everything else names a host by its index here.
    pub hosts: Vec<Host>,
    /// The networks.
    pub networks: Vec<Network>,
    /// Interfaces that are not meant to join hosts, such as `docker0`, and were not tried.
    pub ignored_cards: Vec<String>,
    /// Faults first, and then advice.
    pub findings: Vec<Finding>,
    /// Whether an allreduce on all ranks gave the right result.
    pub checked: bool,
    /// Lines for a shell, with the settings under which it did.
    pub exports: Vec<String>,
    /// Whether this rank should show the report: it is rank 0, or cannot count on rank 0 to.
    #[serde(skip)]
    pub is_spokesman: bool,
}

/// The state of a cluster.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Verdict {
    /// No network has a fault.
    Sound,
    /// ringway can join all ranks, but a network has a fault.
    Flawed,
    /// ringway cannot join all ranks.
    Split,
    /// Some ranks are missing.
    Incomplete,
}

/// One host.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Host {
    /// The kernel's name for it.
    pub name: String,
    /// Its ranks.
    pub ranks: Vec<usize>,
    /// Each as `NIC ADDRESS/PREFIX`.
    pub addresses: Vec<String>,
}

/// Addresses that are meant to reach each other; or all RDMA ports.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Network {
    /// Its interfaces' names, or `verbs`.
    pub name: String,
    /// Its subnets.
    pub subnets: Vec<String>,
    /// Whether host names resolve to it.
    pub is_default: bool,
    /// Its hosts, in sets that reach each other with no slow uplink between.
    pub islands: Vec<Vec<usize>>,
    /// The paths that were tried.
    pub paths: Vec<Path>,
}

/// One direction between two hosts.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Path {
    /// The host that dialled and sent.
    pub from: usize,
    /// The other.
    pub to: usize,
    /// Whether it works.
    pub outcome: Outcome,
    /// The quickest of ten round trips, in microseconds.
    pub round_trip_us: Option<f32>,
    /// The payload that one connection delivers, in Mbit/s.
    pub mbps: Option<f32>,
    /// The largest packet that is known to pass.
    pub mtu: Option<u32>,
}

/// What came of dialling.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Outcome {
    /// The right rank answered, and full-size packets crossed both ways.
    Works,
    /// The interface has no route there.
    NoRoute,
    /// The connection was refused.
    Refused,
    /// Nothing came back.
    NoReply,
    /// Something answered that is not the rank, or both hosts have the address.
    WrongProcess,
    /// Small packets pass, and large ones do not.
    LargePacketsStall,
    /// Something else, which a finding spells out.
    Failed,
}

/// One thing that is wrong, or worth knowing.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Finding {
    /// What it is about.
    pub kind: FindingKind,
    /// Whether it counts for the verdict. If not, it is advice.
    pub is_fault: bool,
    /// An index into the networks, if it is about one.
    pub network: Option<usize>,
    /// The hosts to look at.
    pub hosts: Vec<usize>,
    /// In words.
    pub text: String,
}

/// What a [`Finding`] is about. Those from `HostName` on are advice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum FindingKind {
    /// Ranks never arrived, or went away.
    Missing,
    /// The allreduce failed.
    CannotJoin,
    /// Paths fail; their [`Outcome`] says how.
    Unreachable,
    /// Paths fail whose opposite direction works.
    OneWay,
    /// Some hosts are not on a network at all.
    Partial,
    /// A host is much slower than the others.
    SlowHost,
    /// Hosts fall into sets that are much slower between than within.
    SlowUplink,
    /// A host's name resolves to nothing, to loopback, or to a network that does not join all hosts.
    HostName,
    /// A setting differs between ranks.
    Settings,
    /// MTUs differ on one network.
    Mtu,
    /// Ranks would take the same GPU.
    SharedGpu,
    /// The limit on descriptors or on locked memory is low.
    Limit,
    /// A host has RDMA devices that cannot be used.
    NoVerbs,
    /// The deadline came before all was measured.
    Unfinished,
}

impl Report {
    /// The report as JSON, with a `version`.
    pub fn to_json(&self) -> String {
        serde_json::to_string(self).expect("plain data becomes JSON") + "\n"
    }
}

impl Verdict {
    /// The exit code of `ringway doctor`.
    pub fn exit_code(self) -> u8 {
        match self {
            Self::Sound => 0,
            Self::Flawed => 3,
            Self::Split => 4,
            Self::Incomplete => 5,
        }
    }
}

impl Finding {
    pub(crate) fn new(
        kind: FindingKind,
        network: Option<usize>,
        hosts: impl IntoIterator<Item = usize>,
        text: String,
    ) -> Self {
        let hosts = hosts.into_iter().collect();
        Self { kind, is_fault: kind < FindingKind::HostName, network, hosts, text }
    }
}
